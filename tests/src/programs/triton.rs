//! NVIDIA's Triton Inference Server on the CPU, with the models in tests/interop/triton, and its own client.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::{Server, tethered};
use crate::free_port;
use crate::install::{cached, virtualenv};

const MODEL: &str = include_str!("../../interop/triton/model.py");
const CLIENT: &str = include_str!("../../interop/triton/client.py");
const CONFIG: &str = r#"
backend: "python"
instance_group [{ kind: KIND_CPU }]
input [{ name: "text_input" data_type: TYPE_STRING dims: [1] }, { name: "max_tokens" data_type: TYPE_INT32 dims: [1] }]
output [
  { name: "text_output" data_type: TYPE_STRING dims: [1] },
  { name: "num_input_tokens" data_type: TYPE_UINT32 dims: [1] },
  { name: "num_output_tokens" data_type: TYPE_UINT32 dims: [1] }
]
"#;

pub struct Triton {
    environment: PathBuf,
    /// The server's own folder, inside the wheel.
    home: PathBuf,
    libpython: String,
    models: PathBuf,
}

impl Triton {
    pub fn install() -> Result<Self> {
        let environment = virtualenv("triton", &["nvidia-pytriton==0.7.0", "tritonclient==2.75.0"])?;
        let script = "import sysconfig; print(*sysconfig.get_config_vars('py_version_short', 'LIBDIR'))";
        let facts = Command::new(environment.join("bin/python")).args(["-c", script]).output()?.stdout;
        let (version, libpython) = str::from_utf8(&facts)?.trim().split_once(' ').context("Python did not run")?;
        let home = environment.join(format!("lib/python{version}/site-packages/pytriton/tritonserver"));

        // The wheel has a stub for each version of Python, and leaves the choice to whoever starts the server.
        let stub = home.join("backends/python/triton_python_backend_stub");
        if !stub.exists() {
            let own = home.join(format!("python_backend_stubs/{version}/triton_python_backend_stub"));
            fs::copy(own, stub).with_context(|| format!("Triton has no stub for Python {version}"))?;
        }
        let models = cached("triton-models", &format!("{:x}", digest(&[MODEL, CONFIG])), |dir| {
            for (name, is_decoupled) in [("marked", true), ("unmarked", true), ("whole", false)] {
                let policy = format!("model_transaction_policy {{ decoupled: {is_decoupled} }}");
                fs::create_dir_all(dir.join(name).join("1"))?;
                fs::write(dir.join(name).join("1/model.py"), MODEL)?;
                fs::write(dir.join(name).join("config.pbtxt"), policy + CONFIG)?;
            }
            Ok(())
        })?;
        Ok(Self { environment, home, libpython: libpython.to_owned(), models })
    }

    /// Also gives its gRPC port.
    pub fn start(&self) -> Result<(Server, u16)> {
        let (http, grpc) = (free_port(), free_port());
        let mut command = tethered(None, self.home.join("bin/tritonserver"));
        // The stub takes its packages from the first Python on the path.
        command.env("PATH", format!("{}:{}", self.environment.join("bin").display(), env::var("PATH")?));
        command.env("LD_LIBRARY_PATH", &self.libpython).env("PYTHONDONTWRITEBYTECODE", "1");
        command.arg("--model-repository").arg(&self.models).arg("--backend-directory").arg(self.home.join("backends"));
        command.args(["--http-address", "127.0.0.1", "--http-port", &http.to_string(), "--allow-metrics", "false"]);
        command.args(["--grpc-address", "127.0.0.1", "--grpc-port", &grpc.to_string()]);
        command.args(["--disable-auto-complete-config", "--backend-config", "python,shm-default-byte-size=1048576"]);
        Ok((Server::start(&mut command, http, "/v2/health/ready")?, grpc))
    }

    /// It ends with its standard input.
    pub fn client(&self, port: u16) -> Command {
        let mut command = Command::new(self.environment.join("bin/python"));
        command.args(["-c", CLIENT, &port.to_string()]).env("no_grpc_proxy", "127.0.0.1");
        command
    }
}

fn digest(texts: &[&str]) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::default().hash_one(texts)
}
