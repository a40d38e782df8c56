//! What a CUDA card needs at run time: the driver, and NVRTC with CUDA's headers, which compile the kernels.
//!
//! The last two come from a CUDA toolkit, or from the wheels that PyTorch installs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// Those that the kernels include. The last is included by `mma.h`, and comes in a wheel of its own.
const HEADERS: [&str; 2] = ["cuda_fp16.h", "crt/mma.h"];
const WHEELS: &str = "`pip install nvidia-cuda-nvrtc nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl`";

/// Why no CUDA card can be used, and the cure. Otherwise it has made NVRTC and the headers ready for CubeCL.
pub(super) fn problem() -> Option<&'static str> {
    static PROBLEM: OnceLock<Option<String>> = OnceLock::new();
    PROBLEM.get_or_init(|| check_driver().and_then(|()| prepare_compiler()).err()).as_deref()
}

fn check_driver() -> Result<(), String> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(
            "the NVIDIA driver (libcuda) was not found; install it, or in a container pass `--gpus all`"
                .into(),
        );
    }
    match cudarc::driver::CudaContext::device_count() {
        Ok(1..) => Ok(()),
        Ok(_) => Err("the NVIDIA driver sees no card; check CUDA_VISIBLE_DEVICES and `nvidia-smi`".into()),
        Err(error) => Err(format!(
            "the NVIDIA driver does not start ({:?}); check CUDA_VISIBLE_DEVICES and `nvidia-smi`",
            error.0
        )),
    }
}

fn prepare_compiler() -> Result<(), String> {
    let named = ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let toolkits = ["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from);
    // PyTorch's Triton brings all the headers, where NVIDIA's wheels may lack some.
    let of_wheels = |site: PathBuf| {
        ["nvidia/cu13", "nvidia/cuda_nvrtc", "nvidia/cuda_runtime", "triton/backends/nvidia"]
            .map(|part| site.join(part))
    };
    let roots: Vec<_> = named.chain(python_sites().into_iter().flat_map(of_wheels)).chain(toolkits).collect();

    // SAFETY: this only tries to load NVRTC.
    if !roots.iter().any(|root| load_nvrtc(root)) && !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
        return Err(format!(
            "NVRTC (libnvrtc), which compiles the kernels, was not found; set CUDA_PATH to a CUDA toolkit, or run {WHEELS}"
        ));
    }
    let has_headers =
        |root: &&PathBuf| HEADERS.iter().all(|header| root.join("include").join(header).is_file());
    let root = roots.iter().find(has_headers).ok_or_else(|| {
        format!(
            "CUDA's headers ({}) were not found; set CUDA_PATH to a CUDA toolkit, or run {WHEELS}",
            HEADERS.join(", ")
        )
    })?;
    if std::env::var_os("CUDA_PATH").is_none_or(|named| named != *root) {
        // SAFETY: CubeCL takes the headers' place from nowhere else. This runs once, as a device is chosen, and the threads
        // that read the environment later start after it.
        unsafe { std::env::set_var("CUDA_PATH", root) };
    }
    Ok(())
}

/// Where Python's packages lie: beside this code if it is in a wheel, and for the `python3` on the path.
fn python_sites() -> Vec<PathBuf> {
    let listed = Command::new("python3")
        .args(["-c", "import sys; print(*filter(None, sys.path), sep='\\n')"])
        .output();
    let listed = listed.map_or(String::new(), |output| String::from_utf8_lossy(&output.stdout).into());
    let beside = own_file().and_then(|file| Some(file.parent()?.parent()?.into()));
    beside.into_iter().chain(listed.lines().map(PathBuf::from)).collect()
}

/// The program or the library that holds this code.
#[cfg(unix)]
fn own_file() -> Option<PathBuf> {
    // SAFETY: `dladdr` fills the zeroed record, whose name is then a C string that lives as long as this code does.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known =
            libc::dladdr(own_file as *const libc::c_void, &mut found) != 0 && !found.dli_fname.is_null();
        is_known.then(|| std::ffi::CStr::from_ptr(found.dli_fname).to_string_lossy().into_owned().into())
    }
}

/// Loads any NVRTC under `root` for good, after its built-ins. Later loads by its name then find it.
#[cfg(unix)]
fn load_nvrtc(root: &Path) -> bool {
    use std::os::unix::ffi::OsStringExt;

    let files: Vec<_> =
        ["lib", "lib64"].iter().flat_map(|folder| root.join(folder).read_dir()).flatten().flatten().collect();
    let load = |prefix: &str| {
        files.iter().filter(|file| file.file_name().to_string_lossy().starts_with(prefix)).any(|file| {
            let path =
                std::ffi::CString::new(file.path().into_os_string().into_vec()).expect("a path has no zero");
            // SAFETY: it is NVIDIA's library, from a place that the user or Python has named.
            !unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) }.is_null()
        })
    };
    load("libnvrtc-builtins.so");
    load("libnvrtc.so")
}

#[cfg(not(unix))]
fn own_file() -> Option<PathBuf> {
    None
}

/// Windows finds NVRTC on the path.
#[cfg(not(unix))]
fn load_nvrtc(_: &Path) -> bool {
    false
}
