//! GPU metrics and energy readings, from the NVML double through the real agent.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tokenprobe_tests::cuda::DEVICE_UUID;
use tokenprobe_tests::nvml::{Gpu, GpuProcess, Nvml, Status, WATTS};
use tokenprobe_tests::{Agent, Process, agent_path, eventually};

const GIB: f64 = (1u64 << 30) as f64;
const POWER: &str = "hw_power_watts";
const TEMPERATURE: &str = "hw_temperature_celsius";
const ENERGY: &str = "hw_energy_joules_total";
const UTILIZATION: &str = "hw_gpu_utilization_ratio";
const PROCESS_MEMORY: &str = "tokenprobe_gpu_process_memory_usage_bytes";
const PROCESS_UTILIZATION: &str = "tokenprobe_gpu_process_utilization_ratio";
const SM_ACTIVITY: &str = "tokenprobe_gpu_sm_activity_ratio";
const THROTTLED: &str = "tokenprobe_gpu_throttled";

fn idle_process() -> Process {
    Process::spawn(Command::new("sleep").arg("600"))
}

/// A selected process that uses the first GPU.
struct Traced {
    agent: Agent,
    server: Process,
}

fn trace(nvml: &Nvml, args: &[&str]) -> Traced {
    let server = idle_process();
    nvml.set_users(&[server.id()]);
    let agent = Agent::start_with(|command| nvml.give_to(command).args(["--pid", &server.id().to_string()]).args(args));
    Traced { agent, server }
}

#[track_caller]
fn value(agent: &Agent, name: &str, labels: &[&str]) -> f64 {
    eventually(name, || agent.metric(name, labels))
}

/// Waits for one page on which `gone` is absent and `kept` is not.
#[track_caller]
fn only_absent(agent: &Agent, gone: &[&str], kept: &[&str]) {
    eventually(&format!("a page with {kept:?} and without {gone:?}"), || {
        let page = agent.metrics();
        (kept.iter().all(|text| page.contains(text)) && !gone.iter().any(|text| page.contains(text))).then_some(())
    });
}

fn add_second_gpu(nvml: &Nvml) {
    nvml.change(|machine| {
        machine.gpus.push(Gpu { uuid: "GPU-second".into(), watts: 90, processes: vec![], ..machine.gpus[0].clone() });
    });
}

/// Stops the agent, which must end well, and gives what its log said of NVML and the energy readings that it recorded.
fn stop(agent: Agent) -> (Vec<String>, Vec<Value>) {
    let stopped = agent.stop();
    assert!(stopped.status.success(), "{}\n{}", stopped.status, stopped.log);
    let said = stopped.log.lines().filter(|line| line.contains("NVML") || line.contains("GPU metrics"));
    let events = stopped.recording.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    (said.map(str::to_owned).collect(), events.filter_map(|event| event.get("energy").cloned()).collect())
}

#[test]
fn every_value_is_exported_in_base_units_under_its_gpus_uuid() {
    let nvml = Nvml::with_one_gpu();
    add_second_gpu(&nvml);
    let Traced { agent, server } = &trace(&nvml, &[]);
    let (id, pid) = (format!(r#"hw_id="{DEVICE_UUID}""#), format!(r#"process_pid="{}""#, server.id()));
    for (name, label, expected) in [
        (UTILIZATION, r#"hw_gpu_task="general""#, 0.87),
        ("tokenprobe_gpu_memory_activity_ratio", "", 0.42),
        ("hw_gpu_memory_usage_bytes", r#"hw_model="Simulated GPU""#, 20.0 * GIB),
        ("hw_gpu_memory_limit_bytes", r#"hw_driver_version="580.0.1""#, 80.0 * GIB),
        ("hw_gpu_memory_utilization_ratio", "", 0.25),
        (POWER, r#"hw_type="gpu""#, f64::from(WATTS)),
        ("tokenprobe_gpu_power_limit_watts", "", 700.0),
        (TEMPERATURE, "", 61.0),
        ("tokenprobe_gpu_clock_hertz", r#"domain="sm""#, 1.98e9),
        ("tokenprobe_gpu_clock_hertz", r#"domain="memory""#, 2.619e9),
        (SM_ACTIVITY, "", 0.75),
        ("tokenprobe_gpu_sm_occupancy_ratio", "", 0.25),
        ("tokenprobe_gpu_memory_bandwidth_ratio", "", 0.5),
        (PROCESS_MEMORY, &pid, GIB),
        (PROCESS_UTILIZATION, &pid, 0.3),
    ] {
        assert_eq!(value(agent, name, &[&id, label]), expected, "{name}");
    }
    assert_eq!(value(agent, POWER, &[r#"hw_id="GPU-second""#]), 90.0);
    only_absent(agent, &["tensor_activity"], &[SM_ACTIVITY]);
}

#[test]
fn idle_is_no_throttling_and_the_newest_reasons_count_where_the_driver_knows_them() {
    let nvml = Nvml::with_one_gpu();
    nvml.change(|machine| machine.gpus[0].throttle_reasons = 0x001);
    let Traced { agent, .. } = &trace(&nvml, &[]);
    assert_eq!(value(agent, THROTTLED, &[]), 0.0);

    nvml.change(|machine| machine.gpus[0].throttle_reasons = 0x604);
    eventually("three reasons", || agent.metric(THROTTLED, &[]).filter(|&reasons| reasons == 3.0));
    for reason in ["sw_power_cap", "board_limit", "reliability"] {
        assert_eq!(value(agent, THROTTLED, &[&format!(r#"reason="{reason}""#)]), 1.0);
    }

    nvml.change(|machine| (machine.gpus[0].throttle_reasons, machine.gpus[0].supported_throttle_reasons) = (0, 0x1ff));
    only_absent(agent, &["board_limit", "reliability"], &["sw_power_cap"]);
}

#[test]
fn only_selected_processes_get_series_and_only_while_they_use_the_gpu() {
    let nvml = Nvml::with_one_gpu();
    let (Traced { agent, server }, stranger) = (&trace(&nvml, &[]), idle_process());
    let [ours, theirs] = [server, &stranger].map(|process| format!(r#"process_pid="{}""#, process.id()));
    nvml.change(|machine| {
        let resting = GpuProcess { pid: server.id(), bytes: Some(7), percent: 0 };
        machine.gpus[0].processes = vec![GpuProcess { pid: stranger.id(), percent: 50, ..resting }, resting];
    });
    eventually("the new size", || agent.metric(PROCESS_MEMORY, &[]).filter(|&bytes| bytes == 7.0));
    only_absent(agent, &[&theirs, PROCESS_UTILIZATION], &[&ours]);

    nvml.change(|machine| machine.gpus[0].processes = vec![GpuProcess { pid: server.id(), bytes: None, percent: 9 }]);
    only_absent(agent, &[PROCESS_MEMORY], &[PROCESS_UTILIZATION]);
    nvml.set_users(&[stranger.id()]);
    only_absent(agent, &["process_pid"], &[POWER]);
}

#[test]
fn a_gpu_has_series_for_its_32_largest_processes_at_most() {
    let nvml = Nvml::with_one_gpu();
    let servers: Vec<_> = (0..40).map(|_| idle_process()).collect();
    let sized = (1..).zip(&servers).map(|(bytes, it)| GpuProcess { pid: it.id(), bytes: Some(bytes), percent: 1 });
    nvml.change(|machine| machine.gpus[0].processes = sized.collect());
    let pids = servers.iter().map(|server| format!("--pid={}", server.id()));
    let agent = Agent::start_with(|command| nvml.give_to(command).args(pids));
    assert_eq!(value(&agent, PROCESS_MEMORY, &[]), f64::from((9..=40).sum::<u32>()));
}

#[test]
fn energy_is_recorded_only_for_gpus_that_selected_processes_use() {
    let nvml = Nvml::with_one_gpu();
    add_second_gpu(&nvml);
    let Traced { agent, server } = trace(&nvml, &[]);
    let first = format!(r#"hw_id="{DEVICE_UUID}""#);
    eventually("two rounds", || agent.metric(ENERGY, &[&first]).filter(|&joules| joules > 0.0));
    let (said, readings) = stop(agent);
    assert_eq!(said, [""; 0]);
    assert!(readings.len() >= 5, "{readings:?}");
    let number = |reading: &Value, name| reading[name].as_u64().unwrap();
    for pair in readings.windows(2) {
        assert_eq!((&pair[0]["device"], &pair[0]["users"]), (&DEVICE_UUID.into(), &vec![server.id()].into()));
        // The counter was read between the previous reading's time and this one's.
        let read_at = number(&pair[1], "millijoules") * 1_000_000 / u64::from(WATTS);
        assert!((number(&pair[0], "at")..=number(&pair[1], "at")).contains(&read_at), "{pair:?}");
    }
}

#[test]
fn energy_counts_from_the_agents_start_and_never_falls() {
    let nvml = Nvml::with_one_gpu();
    let started = std::time::Instant::now();
    let Traced { agent, .. } = &trace(&nvml, &[]);
    let before = eventually("some energy", || agent.metric(ENERGY, &[]).filter(|&joules| joules > 0.0));
    // The driver is reloaded, and the GPU draws nothing after that.
    nvml.change(|machine| machine.gpus[0].watts = 0);
    eventually("no power", || agent.metric(POWER, &[]).filter(|&watts| watts == 0.0));
    let after = value(agent, ENERGY, &[]);
    assert!(before <= after && after <= started.elapsed().as_secs_f64() * f64::from(WATTS), "{before}, {after}");
}

#[test]
fn under_mig_what_is_unsupported_or_shared_is_absent_and_nothing_is_logged() {
    let nvml = Nvml::with_one_gpu();
    nvml.change(|machine| machine.gpus[0].mig = true);
    let Traced { agent, server: _server } = trace(&nvml, &[]);
    eventually("two rounds", || agent.metric(ENERGY, &[]).filter(|&joules| joules > 0.0));
    only_absent(&agent, &[UTILIZATION, PROCESS_UTILIZATION, SM_ACTIVITY], &[POWER, PROCESS_MEMORY]);
    assert_eq!(stop(agent), (vec![], vec![]));
}

#[test]
fn a_failing_call_or_a_lost_gpu_takes_only_its_own_values_and_costs_one_log_line() {
    let nvml = Nvml::with_one_gpu();
    add_second_gpu(&nvml);
    let Traced { agent, server: _server } = trace(&nvml, &[]);
    value(&agent, POWER, &[]);
    nvml.change(|machine| machine.failing = [("nvmlDeviceGetPowerUsage".into(), Status::Unknown)].into());
    only_absent(&agent, &[POWER], &[TEMPERATURE]);
    nvml.change(|machine| (machine.failing, machine.gpus[0].lost) = ([].into(), true));
    only_absent(&agent, &[DEVICE_UUID], &[POWER, "GPU-second"]);
    nvml.change(|machine| machine.gpus[0].lost = false);
    value(&agent, SM_ACTIVITY, &[DEVICE_UUID]);

    assert!(value(&agent, "tokenprobe_agent_losses_total", &["nvml_failed"]) >= 2.0);
    let (said, _) = stop(agent);
    assert!(matches!(&said[..], [line] if line.contains("cannot read the power of GPU-")), "{said:?}");
}

#[test]
fn a_hung_driver_leaves_no_stale_value_and_holds_up_neither_the_page_nor_the_exit() {
    let nvml = Nvml::with_one_gpu();
    let Traced { agent, server: _server } = trace(&nvml, &[]);
    value(&agent, POWER, &[]);
    nvml.change(|machine| machine.hanging = Some("nvmlDeviceGetTemperature".into()));
    only_absent(&agent, &["hw_"], &["tokenprobe_agent_losses_total"]);
    let (said, _) = stop(agent);
    assert!(matches!(&said[..], [line] if line.contains("has not answered")), "{said:?}");
}

#[test]
fn a_driver_that_hangs_from_the_start_does_not_keep_the_agent_from_being_ready() {
    let nvml = Nvml::with_one_gpu();
    nvml.change(|machine| machine.hanging = Some("nvmlInit_v2".into()));
    let Traced { agent, server: _server } = trace(&nvml, &[]);
    eventually("the library to be loaded", || has_loaded_nvml(&agent).then_some(()));
    assert_eq!(stop(agent), (vec![], vec![]));
}

#[test]
fn without_a_driver_the_agent_says_so_once_and_runs_on() {
    let nvml = Nvml::with_one_gpu();
    nvml.change(|machine| machine.failing = [("nvmlInit_v2".into(), Status::DriverNotLoaded)].into());
    let Traced { agent, server: _server } = trace(&nvml, &[]);
    eventually("the notice", || agent.log().contains("no GPU metrics").then_some(()));
    only_absent(&agent, &["hw_"], &["tokenprobe_agent_losses_total"]);
    let (said, _) = stop(agent);
    assert!(matches!(&said[..], [line] if line.contains("INFO") && line.contains("driver is not loaded")), "{said:?}");
}

#[test]
fn a_library_that_is_installed_later_is_picked_up() {
    let (nvml, folder) = (Nvml::with_one_gpu(), tempfile::tempdir().unwrap());
    let library = folder.path().join("libnvidia-ml.so.1");
    let Traced { agent, .. } = &trace(&nvml, &["--nvml-path", library.to_str().unwrap()]);
    eventually("the notice", || agent.log().contains("no GPU metrics: cannot load").then_some(()));
    std::os::unix::fs::symlink(Nvml::library(), library).unwrap();
    assert_eq!(value(agent, POWER, &[]), f64::from(WATTS));
}

#[test]
fn gpu_off_loads_no_nvml() {
    let nvml = Nvml::with_one_gpu();
    let off = trace(&nvml, &["--gpu", "off"]);
    let on = trace(&nvml, &[]);
    value(&on.agent, SM_ACTIVITY, &[]);
    assert_eq!((has_loaded_nvml(&off.agent), has_loaded_nvml(&on.agent)), (false, true));
}

fn has_loaded_nvml(agent: &Agent) -> bool {
    fs::read_to_string(format!("/proc/{}/maps", agent.process.id())).unwrap().contains("libnvml_double")
}

#[test]
fn doctor_notes_what_each_gpu_lacks_and_never_fails_for_it() {
    let nvml = Nvml::with_one_gpu();
    let doctor = |expected: &[(&str, &str)]| {
        let output = nvml.give_to(Command::new(agent_path()).arg("doctor")).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        let has = |&(verdict, text)| {
            report.lines().any(|it| it.trim().starts_with::<&str>(verdict) && it.contains::<&str>(text))
        };
        assert!(output.status.success() && expected.iter().all(has), "{report}");
    };
    nvml.change(|machine| {
        let gpu = machine.gpus[0].clone();
        machine.gpus.extend([Gpu { mig: true, ..gpu.clone() }, Gpu { lost: true, ..gpu }]);
    });
    doctor(&[("ok", "580.0.1"), ("ok", DEVICE_UUID), ("note", "MIG is on"), ("note", "no GPM"), ("note", "number 2")]);
    nvml.change(|machine| machine.failing = [("nvmlInit_v2".into(), Status::DriverNotLoaded)].into());
    doctor(&[("note", "driver is not loaded")]);
}
