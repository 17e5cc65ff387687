//! The GPU kit, rehearsed with PyTorch on the CPU. No figure here says anything of a GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use tokenprobe_tests::cuda::Doubles;
use tokenprobe_tests::nvml::Nvml;
use tokenprobe_tests::programs::pytorch;
use tokenprobe_tests::{Process, agent_path};

const LOOPS: [&str; 3] = ["eager", "graph", "overlapped"];

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Behind `wrapper`, which may be empty.
fn python(wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(pytorch::install().unwrap());
    let search_path = std::env::join_paths(["gpu-kit", "tests/interop/kit"].map(in_checkout)).unwrap();
    command.env("PYTHONPATH", search_path).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// What a run of the kit left.
struct Results {
    succeeded: bool,
    findings: Vec<Value>,
    folder: TempDir,
}

impl Results {
    /// The loads are short, and the budget is one that a busy machine does not exhaust.
    fn of(python: &mut Command, args: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        python.arg(in_checkout("gpu-kit/run.py")).arg("--agent").arg(agent_path()).arg("--out").arg(folder.path());
        let status = Process::spawn(python.args(["--scale=0.1", "--budget=3600"]).args(args)).wait().unwrap();
        let mut report: Value = serde_json::from_slice(&fs::read(folder.path().join("report.json")).unwrap()).unwrap();
        let findings = serde_json::from_value(report["findings"].take()).unwrap();
        Self { succeeded: status.success(), findings, folder }
    }

    fn of_simulated_gpu(python: &mut Command, args: &[&str]) -> Self {
        let doubles = Doubles::stage();
        python.env("LIBCUDA_DOUBLE", doubles.libcuda()).env("TOKENPROBE_CUPTI_PATH", doubles.cupti());
        Self::of(python, &[&["--device=simulated"], args].concat())
    }

    #[track_caller]
    fn find(&self, section: &str, name: &str) -> &Value {
        let found = self.findings.iter().find(|finding| finding["section"] == section && finding["name"] == name);
        found.unwrap_or_else(|| panic!("the report has no `{name}` under `{section}`"))
    }

    fn with_verdict(&self, verdict: &str) -> Vec<String> {
        let findings = self.findings.iter().filter(|finding| finding["verdict"] == verdict);
        findings.map(|it| format!("{}: {}", it["section"].as_str().unwrap(), it["name"].as_str().unwrap())).collect()
    }

    /// Far below the target, which is for an idle machine. On a busy one the server's writes do not even leave in waves.
    #[track_caller]
    fn assert_matched(&self, source: &str) {
        for name in LOOPS.map(|name| format!("{source}, {name}")) {
            let figure = |figure| self.find("matching", &name)["figures"][figure].as_f64().unwrap();
            let least = if source == "wire" { 1.0 } else { figure("tokens") / 2.0 };
            assert!(figure("tokens") > 100.0 && figure("right") >= least, "{name}");
            assert!((0.8..1.2).contains(&(figure("reported_steps") / figure("true_steps"))), "{name}");
        }
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.folder.disable_cleanup(true);
            eprintln!("The kit's logs and recordings are kept in {}", self.folder.path().display());
        }
    }
}

#[test]
fn its_scoring_statistics_schedule_and_model_hold() {
    let tests = in_checkout("tests/interop/kit");
    assert!(
        python(&[]).args(["-m", "unittest", "discover", "--start-directory"]).arg(tests).status().unwrap().success()
    );
}

#[test]
fn on_a_cpu_it_matches_the_wire_and_saves_recordings_that_replay() {
    let results = Results::of(&mut python(&[]), &["--device=cpu"]);
    assert_eq!(results.with_verdict("FAILED"), [""; 0]);
    results.assert_matched("wire");
    assert_eq!(results.find("matching", "cupti full, graph")["verdict"], "not run");

    let folder = results.folder.path();
    assert!(Command::new("tar").args(["xf", "recordings.tar.gz"]).current_dir(folder).status().unwrap().success());
    let mut replay = Command::new(agent_path());
    let steps = replay.args(["replay", "recordings/wire-graph.jsonl", "--steps=-", "--json=/dev/null"]);
    let steps = String::from_utf8(steps.current_dir(folder).output().unwrap().stdout).unwrap();
    assert_eq!(results.find("matching", "wire, graph")["figures"]["reported_steps"], steps.lines().count());
}

#[test]
fn on_a_simulated_gpu_every_check_runs() {
    let nvml = Nvml::with_one_gpu();
    let results = Results::of_simulated_gpu(nvml.give_to(&mut python(&[])), &[]);
    assert_eq!((results.with_verdict("FAILED"), results.with_verdict("not run")), (vec![], vec![]));
    ["cupti full", "cupti light", "uprobes", "wire"].into_iter().for_each(|source| results.assert_matched(source));

    // The others measure this machine's load as much as anything.
    let is_measured = |name: &String| name.starts_with("matching") || name.starts_with("overhead");
    assert_eq!(results.with_verdict("MISSED").into_iter().find(|name| !is_measured(name)), None);
    assert_eq!(results.find("overhead", "eager, light")["target"], "at most 3%");
}

#[test]
fn without_ebpf_it_still_times_the_shim_and_matches_its_steps() {
    let mut unprivileged = python(&["setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin"]);
    let results = Results::of_simulated_gpu(&mut unprivileged, &["--only", "timing", "matching"]);
    assert!(results.find("machine", "eBPF")["text"].as_str().unwrap().contains("not privileged"));
    assert_eq!(results.with_verdict("FAILED"), [""; 0]);
    assert_eq!(results.with_verdict("not run"), LOOPS.map(|name| format!("matching: uprobes, {name}")));
    assert_eq!(results.find("timing", "full, overlapped")["verdict"], "met");
    assert_eq!(results.find("matching", "cupti full, graph")["figures"]["replayed"], true);
    ["cupti full", "cupti light", "wire"].into_iter().for_each(|source| results.assert_matched(source));
}

#[test]
fn a_level_that_crashes_its_server_fails_only_its_own_checks() {
    let results = Results::of_simulated_gpu(python(&[]).env("CRASH_AT_LEVEL", "full"), &["--only", "timing"]);
    assert!(!results.succeeded);
    for name in LOOPS {
        let crashed = results.find("timing", &format!("full, {name}"));
        assert!(crashed["verdict"] == "FAILED" && crashed["text"].as_str().unwrap().contains("Aborted"), "{crashed}");
        assert_eq!(results.find("timing", &format!("light, {name}"))["verdict"], "met");
    }
}
