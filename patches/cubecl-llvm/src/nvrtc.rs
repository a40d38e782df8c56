//! CUDA C++ to machine code.

use std::ffi::{CStr, CString};
use std::path::PathBuf;

use cubecl_core::ir::nvidia::SmArch;
use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

/// Of a multiprocessor, on every card.
const REGISTERS: u32 = 65_536;
/// The blocks, and their threads in all, that a multiprocessor holds on any card.
const MOST_BLOCKS: u32 = 16;
const MOST_THREADS: u32 = 1024;
/// With these `ptxas` fails on a spill, and says how many registers it has used.
const REFUSING_SPILLS: [&str; 3] = ["--verbose", "--warn-on-spills", "--warning-as-error"];

/// The CUBIN of a kernel with so many `threads` in a block, or NVRTC's complaint.
///
/// Left alone, `ptxas` may spill registers to fit one more block on a multiprocessor, even where the block's shared memory
/// leaves no room for it. Such a kernel is compiled again for fewer blocks. Others keep the occupancy that they were tuned with.
pub(crate) fn compile(source: &str, threads: u32, arch: SmArch) -> Result<Vec<u8>, String> {
    let (mut bounded, mut blocks) = (source.to_owned(), MOST_BLOCKS.min(MOST_THREADS / threads) + 1);
    while blocks > 1 {
        let registers = match compile_once(&bounded, arch, &REFUSING_SPILLS) {
            Ok(cubin) => return Ok(cubin),
            Err(log) => registers_of_spilling(&log),
        };
        let Some(registers) = registers else { break };
        // Registers are handed out in eights.
        blocks = blocks.min(REGISTERS / (registers.next_multiple_of(8) * threads)).max(2) - 1;
        bounded = source.replace(
            &format!("__launch_bounds__({threads})"),
            &format!("__launch_bounds__({threads}, {blocks})"),
        );
    }
    compile_once(&bounded, arch, &[])
}

/// The major and the minor one.
pub(crate) fn version() -> [i32; 2] {
    let [mut major, mut minor] = [0; 2];
    // SAFETY: it only writes the two numbers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    [major, minor]
}

/// How many registers a kernel uses, if the `log` of `ptxas` says that it spills others.
fn registers_of_spilling(log: &str) -> Option<u32> {
    let (_, after) = log.split_once("Used ").filter(|_| !log.contains(" 0 bytes spill stores"))?;
    after.split_once(" registers")?.0.parse().ok()
}

/// The headers are those under `CUDA_PATH`.
fn compile_once(source: &str, arch: SmArch, ptxas_options: &[&str]) -> Result<Vec<u8>, String> {
    let headers = PathBuf::from(std::env::var_os("CUDA_PATH").ok_or("CUDA_PATH is not set")?).join("include");
    let mut options = vec![
        format!("--gpu-architecture={}", arch.target_cpu()),
        format!("--include-path={}", headers.display()),
        format!("--include-path={}", headers.join("cccl").display()),
        "--generate-line-info".into(),
    ];
    options.extend(ptxas_options.iter().map(|option| format!("--ptxas-options={option}")));
    let source = CString::new(source).map_err(|error| error.to_string())?;
    let failure = |error: NvrtcError| format!("NVRTC failed with {:?}", error.0);
    let program = result::create_program(&source, None).map_err(failure)?;
    // SAFETY: the program is destroyed after its last use, and its source outlives it.
    unsafe {
        let cubin = result::compile_program(program, &options).and_then(|()| cubin(program));
        let cubin = cubin.map_err(|error| format!("{}:\n{}", failure(error), log(program)));
        result::destroy_program(program).map_err(failure)?;
        cubin
    }
}

/// # Safety
///
/// The `program` must not have been destroyed.
unsafe fn cubin(program: sys::nvrtcProgram) -> Result<Vec<u8>, NvrtcError> {
    let mut len = 0;
    // SAFETY: the buffer has the length that NVRTC asks for.
    unsafe {
        sys::nvrtcGetCUBINSize(program, &mut len).result()?;
        let mut cubin = vec![0u8; len];
        sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
        Ok(cubin)
    }
}

/// # Safety
///
/// The `program` must not have been destroyed.
unsafe fn log(program: sys::nvrtcProgram) -> String {
    // SAFETY: NVRTC's log is a C string.
    unsafe {
        let log = result::get_program_log(program);
        log.map_or(String::new(), |log| CStr::from_ptr(log.as_ptr()).to_string_lossy().into())
    }
}
