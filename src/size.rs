//! Byte counts as people read and type them.

use std::fmt;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// Bytes in the f32 that every model computes in.
pub(crate) const FLOAT: usize = size_of::<f32>();

/// Sizes above an exbibyte are typing mistakes.
const LARGEST: f64 = (1u64 << 60) as f64;

/// From this size on, a block has pages of its own.
pub(crate) const LARGE_BLOCK: usize = 32 * KIB;

pub(crate) fn page_size() -> usize {
    #[cfg(target_os = "linux")]
    // SAFETY: `sysconf` only reads.
    return unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    #[cfg(not(target_os = "linux"))]
    return 16 * KIB;
}

/// What a block costs in RSS: whole pages, or a header and a share of the holes among small blocks.
pub(crate) fn resident(bytes: usize) -> usize {
    if bytes >= LARGE_BLOCK { bytes.next_multiple_of(page_size()) } else { bytes + bytes / 6 + 32 }
}

/// Shows as `1.5 MiB`.
#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub(crate) usize);

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let power = self.0.max(1).ilog(1024) as usize;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
        let number = format!("{:.1}", self.0 as f64 / 1024f64.powi(power as i32));
        formatter.pad(&format!("{} {unit}", number.trim_end_matches(".0")))
    }
}

/// Reads `256MB`, `256 MiB`, `0.5g` or a bare number of bytes, in any case. `kB`, `MB`, `GB` and `TB`
/// are powers of 1000. With an `i`, or as a single letter as in `docker -m`, they are powers of 1024.
/// `None` unless the size is at least one byte.
pub(crate) fn parse(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = match &text[number.len()..] {
        "" | "b" | "byte" | "bytes" => 1.0,
        unit => {
            let base: f64 = match &unit[1..] {
                "b" => 1000.0,
                "" | "i" | "ib" => 1024.0,
                _ => return None,
            };
            base.powi("kmgtp".find(&unit[..1])? as i32 + 1)
        }
    };
    let bytes = number.trim().parse::<f64>().ok()? * unit;
    (1.0..=LARGEST).contains(&bytes).then_some(bytes.round() as usize)
}

/// `1017096` as `1,017,096`.
pub(crate) fn grouped(count: usize) -> String {
    indicatif::HumanCount(count as u64).to_string()
}

/// `1 patch`, `2,048 patches`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    let plural = if noun.ends_with("ch") { "es" } else { "s" };
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { plural })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_type_them() {
        for (text, bytes) in [
            ("256MB", 256_000_000),
            ("256 MiB", 256 * MIB),
            (" 256mib ", 256 * MIB),
            ("256Mi", 256 * MIB),
            ("0.5g", 512 * MIB),
            (".5 GB", 500_000_000),
            ("268435456", 256 * MIB),
            ("1_000 B", 1000),
            ("2e8", 200_000_000),
        ] {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_size() {
        for text in
            ["", "0", "0 MiB", "-1g", "MiB", "nan", "inf", "1e30", "99999999 TiB", "1,5 GB", "5 MBit", "2 é"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn shows_binary_units() {
        let shown = [0, 1023, 1536, 512 * MIB, usize::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.5 KiB", "512 MiB", "16 EiB"]);
    }
}
