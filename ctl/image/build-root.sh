#!/bin/sh
# Builds into the folder $1 the parts of the appliance that come from Debian alone: slot.squashfs,
# vmlinuz, initrd (without its init) and BOOTX64.EFI. The cache is keyed by this file's text.
set -eu
out=$1
root=$out/slot/debian
# shellcheck source=ctl/image/debian.sh
. "$(dirname "$0")/debian.sh"

packages="systemd systemd-sysv systemd-resolved systemd-timesyncd udev dbus mount openssh-server
    grub-efi-amd64-bin libelf1t64
    nvme-cli mdadm lvm2 ndctl daxctl e2fsprogs xfsprogs dosfstools fdisk
    rdma-core ibverbs-providers ibverbs-utils librdmacm1t64
    iproute2 iputils-ping ethtool pciutils procps less nano xz-utils zstd
    firmware-bnx2 firmware-bnx2x firmware-intel-misc firmware-misc-nonfree firmware-qlogic firmware-realtek"
# What a boot disk may hang on.
boot_modules="squashfs overlay ext4 sd_mod ahci ata_piix nvme vmd xhci_pci ehci_pci usb_storage uas
    sdhci_pci mmc_block megaraid_sas mpt3sas smartpqi virtio_pci virtio_blk virtio_scsi vmw_pvscsi hv_storvsc"
grub_modules="part_gpt fat squash4 normal linux loadenv probe regexp test echo sleep reboot configfile smbios
    serial terminal font gfxterm efi_gop"

mkdir "$out/slot"
# Zero-copy AF_XDP on virtio-net needs the kernel from backports.
install_debian "$root" trixie trixie-backports "$packages"
cp "$root/boot/vmlinuz-$version" "$out/vmlinuz"

# shellcheck disable=SC2086 # a list
chroot "$root" grub-mkimage --format=x86_64-efi --prefix=/EFI/BOOT $grub_modules >"$out/BOOTX64.EFI"
cp "$root/usr/share/grub/ascii.pf2" "$out/"

initrd=$root/initrd
modules=$initrd/lib/modules/$version
mkdir -p "$modules" "$initrd/bin"
cp "$root/usr/bin/busybox" "$initrd/bin/"
cp "$root/usr/lib/modules/$version"/modules.builtin* "$root/usr/lib/modules/$version/modules.order" "$modules/"
# shellcheck disable=SC2086 # a list
for module in $(module_files "$root" $boot_modules); do
    chroot "$root" xzcat "$module" >"$modules/$(basename "$module" .xz)"
done
chroot "$root" depmod -b /initrd "$version"
rm "$modules"/modules.*.bin "$modules/modules.order" "$modules/modules.symbols"
(cd "$initrd" && find . | cpio --quiet -o -H newc) | chroot "$root" zstd -q >"$out/initrd"

(
    cd "$root"
    rm -rf initrd initrd.img* vmlinuz* boot/vmlinuz* boot/initrd.img* dev/* var/cache/* var/log/* var/lib/apt \
        usr/lib/grub usr/share/grub usr/bin/grub-* usr/sbin/grub-* usr/lib/x86_64-linux-gnu/gconv \
        usr/share/man "usr/lib/modules/$version/vmlinuz"
    (cd "usr/lib/modules/$version/kernel" && rm -rf drivers/bluetooth drivers/comedi drivers/iio drivers/staging \
        drivers/net/can net/bluetooth net/mac80211 net/wireless)
    (cd usr/lib/firmware && rm -rf rtw88 rtw89 rtlwifi rtl_bt nxp ti intel/ipu intel/vsc)
    # Nothing that names or unlocks one machine may be in every image.
    rm -f etc/ssh/ssh_host_* etc/nvme/hostnqn etc/nvme/hostid var/lib/dbus/machine-id var/lib/systemd/random-seed
    : >etc/machine-id
    # What starts is chosen in build.sh. Generators would add gettys, mounts and SSH sockets.
    rm -rf etc/systemd/system/*.wants usr/lib/systemd/system-generators
)
chroot "$root" depmod "$version"

# GRUB reads no zstd here, and gzip's checksum notices a stick that rots.
mksquashfs "$out/slot" "$out/slot.squashfs" -quiet -no-progress -no-xattrs -comp gzip -Xcompression-level 2
rm -rf --one-file-system "$out/slot"
