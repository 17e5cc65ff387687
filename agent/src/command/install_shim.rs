//! `tokenprobe install-shim`.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use tempfile::NamedTempFile;
use tokenprobe_abi::shim::LIBRARY;

use crate::gpu::shim::create_public_folder;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libtokenprobe_cupti.so"));

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A folder that the servers can read; it is created if need be
    #[arg(env = "TOKENPROBE_SHIM_DIR", value_name = "DIR")]
    folder: PathBuf,
}

pub(crate) fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let path = install(&args.folder)?;
    writeln!(io::stdout(), "Start the server with:\n\n  CUDA_INJECTION64_PATH={}", path.display())?;
    Ok(ExitCode::SUCCESS)
}

/// Writes the shim into `folder`, and returns the absolute path that `CUDA_INJECTION64_PATH` should hold.
pub(crate) fn install(folder: &Path) -> anyhow::Result<PathBuf> {
    write(folder).with_context(|| {
        format!("cannot write {LIBRARY} into {}; name a folder that you may write to", folder.display())
    })
}

/// By a rename, because writing into a library that a server has mapped crashes that server.
fn write(folder: &Path) -> io::Result<PathBuf> {
    let folder = path::absolute(folder)?;
    create_public_folder(&folder)?;
    let mut new = NamedTempFile::new_in(&folder)?;
    new.write_all(SHIM)?;
    new.as_file().set_permissions(Permissions::from_mode(0o755))?;
    new.as_file().sync_all()?;
    let path = folder.join(LIBRARY);
    new.persist(&path)?;
    Ok(path)
}
