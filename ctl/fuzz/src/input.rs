//! Reads a fuzzer's bytes as a script. Any bytes are one: past the end come zeros.

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// The first byte of the next step, if there is one.
    pub fn step(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    pub fn byte(&mut self) -> u8 {
        self.step().unwrap_or(0)
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_le_bytes(self.array())
    }

    pub fn i16(&mut self) -> i16 {
        i16::from_le_bytes(self.array())
    }

    /// What [`chunk`] wrote.
    pub fn chunk(&mut self) -> &'a [u8] {
        let len = usize::from(self.u16()).min(self.0.len());
        self.0.split_off(..len).expect("there are that many")
    }

    /// Changes a few bytes of something sound, which is too large for the fuzzer to make up.
    pub fn patch(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.byte() % 16 {
            bytes[usize::from(self.u16()) % bytes.len()] = self.byte();
        }
    }
}

pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_le_bytes(), bytes].concat()
}

pub fn bit(flags: u8, number: u8) -> bool {
    flags >> number & 1 != 0
}
