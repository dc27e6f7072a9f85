//! LSMT, the layer proper: `header | data sectors | index | trailer`.

pub(crate) mod format;
mod reader;
mod writer;

pub use format::Identity;
pub use reader::Layer;
pub use writer::LayerWriter;
pub(crate) use writer::page_runs;
