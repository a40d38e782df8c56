//! Takes the place of CubeCL's LLVM backend, whose build downloads LLVM and needs a C++ compiler. The public items are those
//! that CubeCL's CUDA runtime names.
//!
//! It turns a kernel into CUDA C++ as CubeCL's feature `cuda-cpp` does, but then calls NVRTC in its own way:
//!
//! - It asks for machine code. A driver loads that from any NVRTC of its major version, but refuses the PTX of a newer one,
//!   and PyTorch's wheels often bring a newer one.
//! - It spills no register for the sake of occupancy.
//! - It keeps the result on the disk.

mod cache;
mod nvrtc;

use cubecl_core::ir::nvidia::SmArch;
use cubecl_core::prelude::KernelDefinition;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Cuda;
use cubecl_server::compiler::{CompilationError, Compiler};
use cubecl_server::kernel::BufferIOAttr;
use nvptx::ptx_version::PtxVersion;

/// Of the cache's files. Raise it with any change to how a source is compiled.
const REVISION: u32 = 1;

pub mod nvptx {
    pub mod ptx_version {
        #[derive(Clone, Copy, Debug)]
        pub enum PtxVersion {}

        impl PtxVersion {
            pub fn for_driver(_: i32) -> Option<Self> {
                None
            }
        }

        impl std::fmt::Display for PtxVersion {
            fn fmt(&self, _: &mut std::fmt::Formatter) -> std::fmt::Result {
                match *self {}
            }
        }
    }
}

pub mod shared {
    pub mod lowered_features {
        pub enum GpuTarget {
            Nvptx,
        }

        pub fn restrict_features<Properties>(_: &mut Properties, _: GpuTarget) {}
    }
}

#[derive(Clone, Debug)]
pub enum LlvmTarget {
    Nvptx,
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

#[derive(Debug, Default)]
pub struct PlironOptions {
    pub arch: Option<()>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<PtxVersion>,
    pub grid_constants: bool,
}

#[derive(Debug)]
pub struct NvptxModule {
    /// CUDA C++.
    pub ir: String,
    /// A CUBIN, which the driver loads through the same call as PTX.
    pub ptx: Vec<std::ffi::c_char>,
    pub io: Vec<BufferIOAttr>,
    pub shared_memory_size: usize,
}

#[non_exhaustive]
pub enum PlironArtifact {
    NvptxCode(NvptxModule),
}

impl std::fmt::Display for PlironArtifact {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self::NvptxCode(module) = self;
        formatter.write_str(&module.ir)
    }
}

impl Compiler for PlironCompiler {
    type Representation = PlironArtifact;
    type CompilationOptions = PlironOptions;

    fn compile(
        &mut self,
        kernel: KernelDefinition,
        options: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        let failure = |reason: String| CompilationError::Generic { reason, backtrace: Default::default() };
        let arch = options.sm_arch.ok_or_else(|| failure("the card's architecture is unknown".into()))?;
        let threads = kernel.settings.cube_dim.num_elems();
        let kernel =
            CppCompiler::<Cuda>::default().compile(kernel, &cpp_options(arch, options.grid_constants))?;
        let key = format!(
            "{REVISION} {:?} {}\n{}",
            nvrtc::version(),
            arch.target_cpu(),
            cache::renumbered(&kernel.source)
        );
        let cubin =
            cache::get_or_compile(&key, || nvrtc::compile(&kernel.source, threads, arch)).map_err(failure)?;
        Ok(PlironArtifact::NvptxCode(NvptxModule {
            ptx: cubin.into_iter().map(|byte| byte as std::ffi::c_char).collect(),
            ir: kernel.source,
            io: kernel.io,
            shared_memory_size: kernel.shared_memory_size,
        }))
    }

    fn extension(&self) -> &'static str {
        "cpp"
    }

    fn lang_tag(&self) -> &'static str {
        "cuda"
    }
}

/// The runtime keeps its own such options from this backend, so they follow from the compute capability again.
fn cpp_options(arch: SmArch, grid_constants: bool) -> CompilationOptions {
    let supports_features = CppSupportedFeatures {
        grid_constants,
        fast_math: true,
        dp4a: arch.version() >= 61,
        // It needs NVRTC 12.8, and the user's may be older.
        fast_tanh: false,
        clusters: arch.version() >= 90,
        elect_sync: arch.version() >= 90,
    };
    CompilationOptions { supports_features, ..Default::default() }
}
