//! Writes a file through a temporary one, so that no reader sees it half written.

use std::{
    fs::Permissions,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::NamedTempFile;

/// Writes `contents` to a temporary file in `directory`. The caller gives it its final name, with `persist` to replace
/// an existing file or with `persist_noclobber` to keep one.
pub(crate) fn prepare(directory: &Path, contents: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(directory)?;
    file.write_all(contents)?;
    Ok(file)
}
