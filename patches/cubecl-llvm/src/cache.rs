//! Compiled kernels on the disk, since compiling those of a step takes many seconds.
//!
//! A file is a CUBIN and then its key, so one that is cut short, or has another key with the same hash, is never taken.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};

/// `None` if the user has turned off CUDA's own cache, or has no home.
fn path(key: &str) -> Option<PathBuf> {
    let named = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if named("CUDA_CACHE_DISABLE").is_some_and(|value| value != Path::new("0")) {
        return None;
    }
    let folder = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")))?;
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    Some(folder.join(format!("leanburn/kernels/{:016x}", hasher.finish())))
}

/// The `source` with its variables numbered as they appear. CubeCL numbers those in shared memory differently in each process.
pub(crate) fn renumbered(source: &str) -> String {
    // With its dot, PTX's `.v4` is no variable.
    let ends_word = |letter: char| !letter.is_ascii_alphanumeric() && !"_.".contains(letter);
    let (mut numbers, mut text) = (HashMap::new(), String::new());
    for piece in source.split_inclusive(ends_word) {
        let (word, rest) =
            piece.split_at(piece.find(|letter| ends_word(letter) || letter == '.').unwrap_or(piece.len()));
        if word.strip_prefix('v').is_some_and(|digits| digits.parse::<usize>().is_ok()) {
            let next = numbers.len();
            text += &format!("v{}{rest}", numbers.entry(word).or_insert(next));
        } else {
            text += piece;
        }
    }
    text
}

/// The `key` is all that the result of `compile` depends on.
pub(crate) fn get_or_compile(
    key: &str,
    compile: impl FnOnce() -> Result<Vec<u8>, String>,
) -> Result<Vec<u8>, String> {
    let Some(path) = path(key) else { return compile() };
    if let Some(cubin) = std::fs::read(&path).unwrap_or_default().strip_suffix(key.as_bytes()) {
        return Ok(cubin.into());
    }
    let cubin = compile()?;
    // A folder that cannot be written costs only time.
    let _ = write(&path, &[&cubin, key.as_bytes()].concat());
    Ok(cubin)
}

fn write(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().expect("the file is in a folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
