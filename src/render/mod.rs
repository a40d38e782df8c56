//! Pictures, plots and tables.

pub(crate) mod contact_sheet;
pub(crate) mod gallery;
pub(crate) mod heat_map;
pub(crate) mod picture;
pub(crate) mod plot;
pub(crate) mod scale;
pub(crate) mod section;
pub(crate) mod table;
