//! ZFile, compression with random access: `header | blocks, each with a checksum | jump table | trailer`.

mod format;
mod reader;
mod writer;

pub use format::{Algorithm, Compression};
pub use reader::ZFile;
pub use writer::ZFileWriter;
