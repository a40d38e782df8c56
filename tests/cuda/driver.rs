//! A stand-in for NVIDIA's driver, so that `test_cuda.py` can run the CUDA build without a card.
//!
//! It computes nothing, and whatever is read back is zeros. It writes each module's CUBIN, each allocation, each launch and each
//! read-back into the folder `MOCK_LOG`. `MOCK_ARCH` is the compute capability, as in 90. `MOCK_FAULT` is `memory:N`, `module:N` or
//! `lost:N`, for a fault from the Nth allocation, kernel or launch on. It refuses PTX, as a driver older than NVRTC does.

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

const OUT_OF_MEMORY: i32 = 2;
const INVALID_IMAGE: i32 = 200;
const LAUNCH_FAILED: i32 = 719;
const MEMORY: usize = 80 << 30;
static IS_LOST: AtomicBool = AtomicBool::new(false);

fn folder() -> PathBuf {
    std::env::var_os("MOCK_LOG").expect("MOCK_LOG is set").into()
}

fn log(line: String) {
    let file = std::fs::File::options().create(true).append(true).open(folder().join("calls"));
    file.and_then(|mut file| file.write_all((line + "\n").as_bytes())).expect("the log is writable");
}

/// Whether the call that `counter` counts is one that `MOCK_FAULT` makes fail.
fn fails(kind: &str, counter: &AtomicUsize) -> bool {
    let first =
        std::env::var("MOCK_FAULT").ok().and_then(|fault| fault.strip_prefix(kind)?.parse::<usize>().ok());
    first.is_some_and(|first| counter.fetch_add(1, Relaxed) + 1 >= first)
}

fn status() -> i32 {
    if IS_LOST.load(Relaxed) { LAUNCH_FAILED } else { 0 }
}

fn attribute(number: i32) -> i32 {
    let arch = std::env::var("MOCK_ARCH").ok().and_then(|arch| arch.parse().ok()).unwrap_or(90);
    // By `CUdevice_attribute`.
    match number {
        1..=3 => 1024,
        4 => 64,
        5 => i32::MAX,
        6 | 7 => 65_535,
        10 => 32,
        16 => 132,
        75 => arch / 10,
        76 => arch % 10,
        97 if arch >= 90 => 227 << 10,
        97 if arch >= 80 => 163 << 10,
        97 => 48 << 10,
        _ => 1,
    }
}

fn allocate(address: &mut usize, bytes: usize) -> i32 {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 40);
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    log(format!("allocate {bytes}"));
    *address = NEXT.fetch_add(bytes.next_multiple_of(512), Relaxed);
    if fails("memory:", &CALLS) { OUT_OF_MEMORY } else { status() }
}

fn write_text(buffer: *mut c_char, text: &CStr) {
    // SAFETY: callers pass a buffer of at least 32 bytes, and the texts are shorter.
    unsafe { buffer.copy_from(text.as_ptr(), text.count_bytes() + 1) }
}

fn read_back(buffer: *mut u8, bytes: usize) -> i32 {
    log(format!("read {bytes}"));
    // SAFETY: the caller's buffer has so many bytes.
    unsafe { buffer.write_bytes(0, bytes) };
    status()
}

/// The ELF file at `start`, which ends with the later of its two tables. `None` for anything else, such as PTX.
fn cubin<'a>(start: *const u8) -> Option<&'a [u8]> {
    // SAFETY: any module is longer than an ELF header, and that tells the length of the rest.
    let bytes = |len: usize| unsafe { std::slice::from_raw_parts(start, len) };
    let field = |at: usize, len: usize| {
        bytes(64)[at..at + len].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte))
    };
    let table_end =
        |offset: usize, entries: usize| field(offset, 8) + field(entries, 2) * field(entries + 2, 2);
    (bytes(4) == b"\x7fELF").then(|| bytes(table_end(32, 54).max(table_end(40, 58))))
}

/// Defines functions of the driver. Arguments that a function leaves out are ignored, as C's calling convention allows.
macro_rules! driver {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> i32 $body
    )*};
}

/// Defines functions that do nothing, or that only hand out a handle.
macro_rules! trivial {
    ($($idle:ident)*; $($creating:ident)*) => {
        driver! { $($idle() { status() })* $($creating(handle: &mut usize) { *handle = 8; 0 })* }
    };
}

trivial! {
    cuInit cuCtxSetCurrent cuCtxSynchronize cuDevicePrimaryCtxRelease_v2 cuEventDestroy_v2 cuEventQuery cuEventRecord
    cuEventSynchronize cuFuncSetAttribute cuMemFree_v2 cuMemFreeAsync cuMemFreeHost cuMemcpyDtoDAsync_v2 cuMemcpyHtoDAsync_v2
    cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuTensorMapEncodeTiled cuCtxGetStreamPriorityRange;
    cuCtxGetCurrent cuDevicePrimaryCtxRetain cuEventCreate cuStreamCreate cuStreamCreateWithPriority
}

driver! {
    cuDeviceGetCount(count: &mut i32) { *count = 1; 0 }
    cuDeviceGet(device: &mut i32) { *device = 0; 0 }
    cuDriverGetVersion(version: &mut i32) { *version = 13_000; 0 }
    cuDeviceGetAttribute(value: &mut i32, number: i32) { *value = attribute(number); 0 }
    cuDeviceGetName(name: *mut c_char) { write_text(name, c"mock card"); 0 }
    cuDeviceGetPCIBusId(name: *mut c_char) { write_text(name, c"0000:00:00.0"); 0 }
    cuDeviceTotalMem_v2(bytes: &mut usize) { *bytes = MEMORY; 0 }
    cuMemGetInfo_v2(free: &mut usize, all: &mut usize) { (*free, *all) = (MEMORY, MEMORY); 0 }
    cuGetErrorName(_error: i32, text: &mut *const c_char) { *text = c"CUDA_ERROR".as_ptr(); 0 }
    cuGetErrorString(error: i32, text: &mut *const c_char) {
        *text = if error == OUT_OF_MEMORY { c"out of memory" } else { c"unspecified launch failure" }.as_ptr();
        0
    }
    cuMemAlloc_v2(address: &mut usize, bytes: usize) { allocate(address, bytes) }
    cuMemAllocAsync(address: &mut usize, bytes: usize) { allocate(address, bytes) }
    cuMemAllocHost_v2(address: &mut *mut u128, bytes: usize) {
        *address = vec![0u128; bytes / 16 + 1].leak().as_mut_ptr();
        0
    }
    cuMemcpyDtoHAsync_v2(buffer: *mut u8, _address: usize, bytes: usize) { read_back(buffer, bytes) }
    cuMemcpy2DAsync_v2(copy: &[usize; 16]) {
        // The words of `CUDA_MEMCPY2D`. Memory of type 1 is the host's.
        let [.., kind, buffer, _, _, _, width, height] = *copy;
        if kind as u32 == 1 { read_back(buffer as *mut u8, width * height) } else { status() }
    }
    cuModuleLoadData(module: &mut usize, image: *const u8) {
        static MODULES: AtomicUsize = AtomicUsize::new(1);
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let Some(cubin) = cubin(image).filter(|_| !fails("module:", &CALLS)) else { return INVALID_IMAGE };
        *module = MODULES.fetch_add(1, Relaxed);
        std::fs::write(folder().join(format!("{module}.cubin")), cubin).expect("the log is writable");
        0
    }
    cuModuleGetFunction(function: &mut usize, module: usize) { *function = module; 0 }
    cuLaunchKernel(function: *const c_void, _x: u32, _y: u32, _z: u32, _a: u32, _b: u32, _c: u32, shared_bytes: u32) {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        log(format!("launch {} {shared_bytes}", function as usize));
        IS_LOST.fetch_or(fails("lost:", &CALLS), Relaxed);
        status()
    }
}
