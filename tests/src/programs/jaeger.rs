//! Jaeger v2, with its traces in memory.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::{Server, tethered};
use crate::free_port;
use crate::install::{cached, run};

const PACKAGE: &str = "github.com/jaegertracing/jaeger/cmd/jaeger";
/// The Go module's version. `cmd/jaeger` in it is Jaeger 2.12.
const VERSION: &str = "v1.75.0";

pub struct Jaeger {
    /// Serves the query API.
    pub server: Server,
    pub grpc_port: u16,
    pub http_port: u16,
}

impl Jaeger {
    pub fn install() -> Result<PathBuf> {
        let dir = cached("jaeger", VERSION, |dir| {
            eprintln!("Building Jaeger with Go, which takes several minutes");
            let go = |args: &[&str]| run(Command::new("go").args(args).current_dir(dir));
            go(&["mod", "init", "jaegerbuild"])?;
            go(&["get", "-tool", &format!("{PACKAGE}@{VERSION}")])?;
            go(&["build", "-o", "jaeger", PACKAGE])
        })?;
        Ok(dir.join("jaeger"))
    }

    /// Starts it with OTLP and the query API alone: its default configuration opens a dozen more ports.
    pub fn start() -> Result<Self> {
        let (query_port, grpc_port, http_port) = (free_port(), free_port(), free_port());
        let on = |port| json!({"endpoint": format!("127.0.0.1:{port}")});
        let config = json!({
            "receivers": {"otlp": {"protocols": {"grpc": on(grpc_port), "http": on(http_port)}}},
            "exporters": {"jaeger_storage_exporter": {"trace_storage": "memory"}},
            "extensions": {
                "jaeger_storage": {"backends": {"memory": {"memory": {"max_traces": 1000}}}},
                "jaeger_query": {"storage": {"traces": "memory"}, "http": on(query_port), "grpc": on(free_port())},
            },
            "service": {
                "extensions": ["jaeger_storage", "jaeger_query"],
                "pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}},
                "telemetry": {"metrics": {"level": "none"}},
            },
        });
        let mut command = tethered(None, Self::install()?);
        // Its query service would trace itself, and export that to the default OTLP port.
        command.arg(format!("--config=yaml:{config}")).env("OTEL_TRACES_SAMPLER", "always_off");
        let server = Server::start(&mut command, query_port, "/api/services")?;
        crate::eventually("Jaeger to take OTLP", || {
            [grpc_port, http_port].into_iter().all(|port| crate::http::connect(port).is_ok()).then_some(())
        });
        Ok(Self { server, grpc_port, http_port })
    }
}
