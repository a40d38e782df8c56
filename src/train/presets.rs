//! The configs that are built into the binary.

use std::path::Path;

use crate::config::Settings;
use crate::error::{Error, Result};

const PRESETS: [(&str, &str); 12] = [
    ("pointcloud.toml", include_str!("../../configs/pointcloud.toml")),
    ("pointcloud-full.toml", include_str!("../../configs/pointcloud-full.toml")),
    ("voxel.toml", include_str!("../../configs/voxel.toml")),
    ("lidar.toml", include_str!("../../configs/lidar.toml")),
    ("lidar-hd.toml", include_str!("../../configs/lidar-hd.toml")),
    ("pvcnn-aerial.toml", include_str!("../../configs/pvcnn-aerial.toml")),
    ("gan.toml", include_str!("../../configs/gan.toml")),
    ("descriptors.toml", include_str!("../../configs/descriptors.toml")),
    ("ppf-descriptors.toml", include_str!("../../configs/ppf-descriptors.toml")),
    ("pytorch.toml", include_str!("../../configs/pytorch.toml")),
    ("resnet.toml", include_str!("../../configs/resnet.toml")),
    ("unet.toml", include_str!("../../configs/unet.toml")),
];

/// The file name and text of the preset called `name`, with or without `.toml`.
pub(crate) fn find(name: &Path) -> Result<(&'static str, &'static str)> {
    let is_named =
        |(file, _): &(&str, &str)| name == Path::new(file) || name == Path::new(file).with_extension("");
    PRESETS.into_iter().find(is_named).ok_or_else(|| {
        Error::file(
            name,
            format_args!(
                "no such file or preset; the presets are {}",
                PRESETS.map(|(file, _)| file).join(", ")
            ),
        )
    })
}

/// `--config`: a file if there is one, else a preset.
pub(crate) fn settings(config: &Path) -> Result<Settings> {
    if config.exists() && !config.is_dir() {
        log::info!("config: the file {}", config.display());
        return Settings::from_file(config);
    }
    let (name, text) = find(config)?;
    log::info!("config: the built-in preset {name}");
    Settings::from_text(Path::new(name), text)
}
