//! What the emulated machine is made of, and how to say that to QEMU.

use crate::lab::hardware::{DRIVES, ERASE, HOST_INTERFACE, INTERFACE, NVDIMM};

/// PCI slots are fixed, so that addresses and interface names are known before the boot.
const FIRST_NIC_SLOT: usize = 0x08;
const FIRST_DRIVE_SLOT: usize = 0x10;
/// Of each NIC: one for each CPU. Given more, virtio-net also receives on those that it adds for XDP.
const QUEUE_PAIRS: usize = 2;

const NVDIMM_MIB: u32 = 256;

/// XDP refuses a NIC that merges segments, and a frame must carry its real checksums to the other NIC.
const NO_OFFLOADS: &str = "csum=off,gso=off,host_tso4=off,host_tso6=off,host_ecn=off,host_ufo=off,\
    guest_csum=off,guest_tso4=off,guest_tso6=off,guest_ecn=off,guest_ufo=off";

/// The last two make virtio-net's zero-copy mode safe.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable \
    cryptomgr.notests intel_iommu=on nokaslr memmap=128M$1G";

/// These, and four levels of page tables, make a program start three times as fast: QEMU keeps its translations
/// only for code at the same address, and pays for each page that is cleared or walked.
const QUICK_STARTS: &str = "norandmaps randomize_kstack_offset=off init_on_alloc=0 lsm=capability audit=0";

pub struct Machine {
    cpu_model: &'static str,
    cpus: u32,
    memory_mib: u32,
    /// Of 2 MiB each.
    hugepages: u32,
    /// All on one switch. The first is shunt's, and the second the host's.
    nics: Vec<Nic>,
    drives: Vec<Drive>,
    has_nvdimm: bool,
}

struct Nic {
    /// Zero-copy AF_XDP needs this. Without it a NIC is cheaper to emulate.
    behind_iommu: bool,
}

struct Drive {
    /// The size of each, in bytes.
    namespaces: &'static [u64],
    block_size: u32,
    /// A command moves at most 4 KiB times two to this power.
    mdts: u8,
}

impl Machine {
    pub fn standard() -> Self {
        Self {
            cpu_model: "max,la57=off",
            cpus: 2,
            memory_mib: 2560,
            hugepages: 256,
            nics: vec![Nic { behind_iommu: true }, Nic { behind_iommu: false }],
            drives: vec![
                Drive { namespaces: &[256 << 20], block_size: 512, mdts: 3 },
                Drive { namespaces: &[256 << 20, 16 << 20], block_size: 4096, mdts: 7 },
            ],
            has_nvdimm: false,
        }
    }

    /// With no instructions but those that every x86-64 has.
    pub fn baseline() -> Self {
        Self { cpu_model: "qemu64,-pni,-cx16,-lahf-lm", ..Self::standard() }
    }

    /// The second NIC is for management. The appliance reserves its own hugepages.
    pub fn appliance() -> Self {
        let mut machine = Self { hugepages: 0, ..Self::standard() };
        machine.drives.truncate(1);
        machine
    }

    pub fn with_nvdimm(self) -> Self {
        Self { has_nvdimm: true, ..self }
    }

    pub fn without_drives(self) -> Self {
        Self { drives: Vec::new(), ..self }
    }

    /// Tells the tests in the guest which devices to use.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let address = |index| format!("0000:00:{:02x}.0", FIRST_DRIVE_SLOT + index);
        let mut variables = vec![
            (DRIVES, (0..self.drives.len()).map(address).collect::<Vec<_>>().join(",")),
            (INTERFACE, "eth0".into()),
            (HOST_INTERFACE, "eth1".into()),
            (ERASE, "yes".into()),
        ];
        variables.extend(self.has_nvdimm.then(|| (NVDIMM, "namespace0.0".into())));
        variables
    }

    pub fn taps(&self) -> Vec<String> {
        (0..self.nics.len()).map(|index| format!("tap{index}")).collect()
    }

    /// The file behind each namespace of each drive, and its size.
    pub fn drive_files(&self) -> impl Iterator<Item = (String, u64)> {
        self.drives.iter().enumerate().flat_map(|(index, drive)| drive.files(index))
    }

    pub fn kernel_options(&self) -> String {
        format!("{KERNEL_OPTIONS} {QUICK_STARTS} hugepages={}", self.hugepages)
    }

    /// QEMU's arguments for the CPU, the memory and the devices under test.
    pub fn qemu_arguments(&self) -> Vec<String> {
        let Self { cpu_model, cpus, memory_mib, .. } = self;
        let mut options = vec![
            format!("-accel tcg,thread=multi -machine q35 -cpu {cpu_model} -smp {cpus} -m {memory_mib}"),
            "-device intel-iommu,intremap=on,caching-mode=on,aw-bits=48".into(),
        ];
        options.extend(
            self.nics.iter().zip(self.taps()).enumerate().map(|(i, (nic, tap))| nic.options(i, &tap)),
        );
        options.extend(self.drives.iter().enumerate().map(|(index, drive)| drive.options(index)));
        options.extend(self.has_nvdimm.then(|| {
            format!(
                "-machine nvdimm=on -m slots=1,maxmem={}M -device nvdimm,memdev=nvdimm \
                 -object memory-backend-ram,id=nvdimm,size={NVDIMM_MIB}M",
                memory_mib + NVDIMM_MIB
            )
        }));
        options.iter().flat_map(|option| option.split_whitespace()).map(String::from).collect()
    }
}

impl Nic {
    /// Rings keep their default size: behind an IOMMU, QEMU 7.2 makes stray writes with a longer one.
    fn options(&self, index: usize, tap: &str) -> String {
        let (slot, iommu) = (FIRST_NIC_SLOT + index, if self.behind_iommu { "on" } else { "off" });
        // An interrupt for each ring, one for the control queue and one for changes.
        let vectors = 2 * QUEUE_PAIRS + 2;
        format!(
            "-netdev tap,id={tap},ifname={tap},script=no,downscript=no,queues={QUEUE_PAIRS} \
             -device virtio-net-pci,netdev={tap},addr={slot:x},mac=02:00:00:00:00:{slot:02x},romfile=,\
             mq=on,vectors={vectors},\
             disable-legacy=on,iommu_platform={iommu},{NO_OFFLOADS}"
        )
    }
}

impl Drive {
    fn files(&self, index: usize) -> impl Iterator<Item = (String, u64)> {
        (1..).zip(self.namespaces).map(move |(nsid, &bytes)| (format!("drive{index}n{nsid}.img"), bytes))
    }

    fn options(&self, index: usize) -> String {
        let (Self { block_size, mdts, .. }, slot) = (self, FIRST_DRIVE_SLOT + index);
        let mut options =
            format!("-device nvme,id=nvme{index},addr={slot:x},serial=emulated{index},mdts={mdts}");
        for (nsid, (file, _)) in (1..).zip(self.files(index)) {
            options += &format!(
                " -drive id={file},file={file},if=none,format=raw,cache=unsafe,discard=unmap \
                 -device nvme-ns,bus=nvme{index},drive={file},nsid={nsid},shared=off,\
                 logical_block_size={block_size},physical_block_size={block_size}"
            );
        }
        options
    }
}
