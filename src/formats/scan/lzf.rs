//! Marc Lehmann's LZF, in constant memory. The crates for it need the whole of both sides.

use std::io::{self, ErrorKind, Read, Write};

use crate::formats::BUFFER_BYTES;

/// The farthest that a copy reaches back.
const WINDOW: usize = 1 << 13;

/// Fails with `InvalidData` unless `input` unpacks to exactly `expected` bytes.
pub(super) fn unpack(mut input: impl Read, expected: u64, output: &mut impl Write) -> io::Result<()> {
    let damaged = || io::Error::from(ErrorKind::InvalidData);
    let (mut recent, mut written) = (Vec::with_capacity(BUFFER_BYTES + 512), 0);
    while written + (recent.len() as u64) < expected {
        let mut read = |bytes: &mut [u8]| input.read_exact(bytes).map_err(|_| damaged());
        let mut byte = || {
            let mut byte = [0];
            read(&mut byte).map(|()| usize::from(byte[0]))
        };
        let (control, start) = (byte()?, recent.len());
        if control < 32 {
            recent.resize(start + control + 1, 0);
            read(&mut recent[start..])?;
        } else {
            let len = 2 + (control >> 5) + if control >> 5 == 7 { byte()? } else { 0 };
            let from = start.checked_sub(((control & 31) << 8 | byte()?) + 1).ok_or_else(damaged)?;
            // A copy may overlap what it writes.
            (from..from + len).for_each(|index| recent.push(recent[index]));
        }
        if recent.len() >= BUFFER_BYTES {
            let done = recent.len() - WINDOW;
            output.write_all(&recent[..done])?;
            recent.drain(..done);
            written += done as u64;
        }
    }
    if written + recent.len() as u64 == expected { output.write_all(&recent) } else { Err(damaged()) }
}
