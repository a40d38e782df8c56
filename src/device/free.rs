//! A card's free memory, which only its driver knows.

use super::Runtime;

/// `name` is that of the adapter.
pub(super) fn bytes(runtime: Runtime, index: usize, name: &str) -> Option<usize> {
    match (runtime, index, name) {
        #[cfg(feature = "cuda")]
        (Runtime::Cuda, index, _) => {
            Some(cudarc::driver::CudaContext::new(index).ok()?.mem_get_info().ok()?.0)
        }
        #[cfg(feature = "wgpu")]
        (Runtime::Wgpu, _, name) => of_vulkan(name),
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => None,
    }
}

/// By `VK_EXT_memory_budget`. Cards of one name cannot be told apart here, so the fullest counts.
#[cfg(feature = "wgpu")]
fn of_vulkan(name: &str) -> Option<usize> {
    use ash::vk;

    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_1);
    // SAFETY: the system's Vulkan loader is only asked about devices that it has listed, with an extension that
    // they have, and the instance is destroyed after its last use.
    unsafe {
        let loader = ash::Entry::load().ok()?;
        let instance = loader
            .create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)
            .ok()?;
        let free = |device| {
            let is_named =
                instance.get_physical_device_properties(device).device_name_as_c_str().ok()?.to_str()
                    == Ok(name);
            let extensions =
                instance.enumerate_device_extension_properties(device).ok().filter(|_| is_named)?;
            extensions
                .iter()
                .find(|extension| extension.extension_name_as_c_str() == Ok(ash::ext::memory_budget::NAME))?;
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            instance.get_physical_device_memory_properties2(device, &mut properties);
            let heaps = properties.memory_properties.memory_heaps;
            let own = (0..heaps.len())
                .filter(|&heap| heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
            own.map(|heap| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]) as usize).max()
        };
        let least =
            instance.enumerate_physical_devices().unwrap_or_default().into_iter().filter_map(free).min();
        instance.destroy_instance(None);
        least
    }
}
