//! Simulated servers under the real agent, and all that both had to say when the load is over.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use serde::Deserialize;
use serde_json::Value;
use tokenprobe_tests::cuda::Doubles;
use tokenprobe_tests::engine::{Pattern, Settings, Truth, run_ahead_of_other_work};
use tokenprobe_tests::nvml::Nvml;
use tokenprobe_tests::{Agent, Process, Stopped, eventually, http};

const ENGINE: &str = env!("CARGO_BIN_EXE_simulated-engine");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Cupti,
    LightCupti,
    Uprobes,
}

impl Source {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Uprobes { "uprobes" } else { "cupti" }
    }
}

/// A line of `--steps`.
#[derive(Debug, Deserialize)]
pub(super) struct Step {
    pub(super) source: String,
    pub(super) pid: u32,
    pub(super) server_port: u16,
    pub(super) ready_ns: u64,
    pub(super) busy_s: Value,
    pub(super) tokens: Vec<StepToken>,
}

#[derive(Debug, Deserialize)]
pub(super) struct StepToken {
    pub(super) trace_id: String,
    pub(super) index: u64,
    pub(super) confident: bool,
}

/// The files of one or more servers, which share a GPU.
pub(super) struct Stage {
    /// For the servers.
    pub(super) variables: Vec<(&'static str, &'static str)>,
    /// For the agent.
    pub(super) nvml: Option<Nvml>,
    doubles: Doubles,
    servers: Vec<Settings>,
}

pub(super) struct Scene {
    agent: Agent,
    /// Absent where the agent started the server.
    _servers: Option<Process>,
    stage: Stage,
}

pub(super) struct Run {
    /// One for each server.
    pub(super) truths: Vec<Truth>,
    pub(super) agent: Stopped,
    pub(super) step_lines: String,
    stage: Stage,
}

impl Stage {
    pub(super) fn new(patterns: &[Pattern]) -> Self {
        let doubles = Doubles::stage();
        let shared_gpu = doubles.folder().join("gpu");
        File::create(&shared_gpu).unwrap();
        let settings = |(number, &pattern)| Settings {
            pattern,
            libcuda: doubles.libcuda(),
            cupti: doubles.cupti(),
            truth: doubles.folder().join(format!("truth-{number}")),
            shared_gpu: shared_gpu.clone(),
        };
        Self {
            servers: patterns.iter().enumerate().map(settings).collect(),
            variables: Vec::new(),
            nvml: None,
            doubles,
        }
    }

    /// Starts the servers under one parent, and attaches the agent to that.
    pub(super) fn attach(self, source: Source) -> Scene {
        let socket = self.doubles.folder().join("shim.sock");
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"for settings; do "$0" "$settings" & done; wait"#, ENGINE]).args(self.arguments());
        shell.envs(self.variables.iter().copied());
        match source {
            Source::Cupti => _ = self.doubles.inject(&mut shell, &socket),
            Source::LightCupti => _ = self.doubles.inject(&mut shell, &socket).env("TOKENPROBE_SHIM_LEVEL", "light"),
            Source::Uprobes => {}
        }
        let servers = Process::spawn(&mut shell);
        self.ports();
        // Uprobes are for a server that runs already. A shim that finds no agent would only look again in a second.
        if source == Source::Uprobes {
            self.load_cuda();
        }
        let agent = Agent::start_with(|agent| {
            agent.args(["--pid", &servers.id().to_string(), "--gpu", source.name(), "--steps"]).arg(self.steps());
            self.nvml.iter().fold(agent, |agent, nvml| nvml.give_to(agent)).env("TOKENPROBE_SHIM_SOCKET", &socket)
        });
        self.into_scene(agent, Some(servers), source)
    }

    /// Has `tokenprobe run -- ENGINE` start the first server, with no word of the shim.
    pub(super) fn launch(self) -> Scene {
        let agent = Agent::start_with(|agent| {
            // The server would run as the user who ran sudo, and could not write its log.
            agent.env_remove("SUDO_UID").arg("--steps").arg(self.steps());
            agent.args(["--", ENGINE]).args(self.arguments().next())
        });
        self.into_scene(agent, None, Source::Cupti)
    }

    fn into_scene(self, agent: Agent, servers: Option<Process>, source: Source) -> Scene {
        self.load_cuda();
        let ranks: Vec<_> = self.servers.iter().flat_map(|server| Truth::read(&server.truth).ranks).collect();
        let sign = if source == Source::Uprobes { "libcuda.so.1\" in process" } else { "come from its shim" };
        eventually("the agent to see every rank", || (agent.log().matches(sign).count() >= ranks.len()).then_some(()));
        if let Some(nvml) = &self.nvml {
            nvml.set_users(&ranks);
            eventually("NVML to name them", || agent.metric("tokenprobe_gpu_process_memory_usage_bytes", &[]));
        }
        Scene { agent, _servers: servers, stage: self }
    }

    fn arguments(&self) -> impl Iterator<Item = String> {
        self.servers.iter().map(|settings| serde_json::to_string(settings).unwrap())
    }

    fn ports(&self) -> Vec<u16> {
        let port = |server: &Settings| eventually("the server to listen", || Truth::read(&server.truth).port);
        self.servers.iter().map(port).collect()
    }

    fn load_cuda(&self) {
        for port in self.ports() {
            assert_eq!(http::get(port, "/health").unwrap().0, 200);
        }
    }

    fn steps(&self) -> PathBuf {
        self.doubles.folder().join("steps")
    }
}

impl Scene {
    /// Puts `load` on every server at once. It is given the port, and says how many requests it made.
    pub(super) fn run(self, load: impl Fn(u16) -> usize + Sync) -> Run {
        let Self { agent, stage, _servers } = self;
        let load = &|port| {
            run_ahead_of_other_work();
            load(port)
        };
        let requests = thread::scope(|scope| {
            let clients: Vec<_> = stage.ports().into_iter().map(|port| scope.spawn(move || load(port))).collect();
            clients.into_iter().map(|client| client.join().unwrap()).sum()
        });
        agent.wait_for_requests(requests);
        let agent = agent.stop();
        let truths = stage.servers.iter().map(|server| Truth::read(&server.truth)).collect();
        Run { truths, agent, step_lines: fs::read_to_string(stage.steps()).unwrap(), stage }
    }
}

impl Run {
    pub(super) fn steps_of(&self, truth: &Truth) -> Vec<Step> {
        let steps = self.step_lines.lines().map(|line| serde_json::from_str::<Step>(line).unwrap());
        steps.filter(|step| Some(step.server_port) == truth.port).collect()
    }

    pub(super) fn requests_of(&self, truth: &Truth) -> impl Iterator<Item = &Value> {
        self.agent.requests.iter().filter(|request| request["server_port"] == truth.port.unwrap())
    }
}

/// No run can be repeated, but its recording can be replayed.
impl Drop for Run {
    fn drop(&mut self) {
        if thread::panicking() {
            let kept = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
            fs::write(kept.join("recording"), &self.agent.recording).unwrap();
            for Settings { truth, .. } in &self.stage.servers {
                fs::copy(truth, kept.join(truth.file_name().unwrap())).unwrap();
            }
            eprintln!("the recording and the truth are in {}; the agent said:\n{}", kept.display(), self.agent.log);
        }
    }
}
