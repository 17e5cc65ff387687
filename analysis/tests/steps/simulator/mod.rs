//! A seeded server that does continuous batching, and logs the truth.

mod device;
mod front_end;

use std::collections::VecDeque;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokenprobe_analysis::RequestId;
use tokenprobe_analysis::report::StallCause;

use self::device::Device;
pub(crate) use self::device::{Launch, Source};
use self::front_end::FrontEnd;
pub(crate) use self::front_end::Lag;
use crate::script::Script;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) source: Source,
    pub(crate) launch: Launch,
    /// The next step is launched before this one's result is collected.
    pub(crate) overlap: bool,
    pub(crate) ranks: u32,
    /// Every rank copies the result and waits for it, and not just the first.
    pub(crate) all_ranks_copy: bool,
    /// The share of the shim's records that have zero timestamps.
    pub(crate) untimed: f64,
    /// Another server of the same target runs on the same GPU.
    pub(crate) has_neighbour: bool,
    pub(crate) prefill: Prefill,
    pub(crate) text: Text,
    pub(crate) lag: Lag,
    pub(crate) max_batch: usize,
    pub(crate) steps: usize,
    /// The length of a decode step, in milliseconds.
    pub(crate) pace: f64,
    /// By what share of that it varies.
    pub(crate) jitter: f64,
    pub(crate) plants_stalls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Prefill {
    Mixed,
    /// In several mixed steps.
    Chunked,
    /// In steps that give the running streams nothing.
    Alone,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Text {
    Plain,
    /// Some tokens give no event, and a front end that is behind merges events.
    Merged,
    /// A step makes up to four tokens, each with an event.
    Speculated,
}

#[derive(Default)]
pub(crate) struct Truth {
    /// For each step, when its result was ready and when the host had it.
    pub(crate) ready: Vec<(f64, f64)>,
    /// For each request, when each token event was written and the step of its last token.
    pub(crate) tokens: Vec<Vec<(f64, usize)>>,
    pub(crate) stalls: Vec<Planted>,
    pub(crate) gpu_time: f64,
}

/// A stall that the streams which ran before and after `step` went through.
pub(crate) struct Planted {
    pub(crate) step: usize,
    pub(crate) cause: StallCause,
    /// The one whose prompt or socket it was.
    pub(crate) request: Option<RequestId>,
}

struct Job {
    id: RequestId,
    arrived: f64,
    /// The time that each chunk of its prompt takes.
    chunks: Vec<f64>,
    is_long: bool,
    steps_left: u32,
}

const STALL_EVERY: usize = 60;
const CAUSES: [StallCause; 5] =
    [StallCause::Prefill, StallCause::Gpu, StallCause::Host, StallCause::Delivery, StallCause::Client];

pub(crate) fn simulate(setup: Setup, seed: u64) -> (Script, Truth) {
    let (mut script, mut truth, mut rng) = (Script::new(), Truth::default(), SmallRng::seed_from_u64(seed));
    let mut device = Device::new(setup, seed, &mut script);
    let mut front_end = FrontEnd::new(setup, seed);
    let (mut queue, mut running): (VecDeque<Job>, Vec<Job>) = Default::default();
    for step in 0.. {
        if step >= setup.steps && queue.is_empty() && running.is_empty() {
            break;
        }
        let is_idle = queue.is_empty() && running.is_empty();
        let is_due = setup.plants_stalls && step % STALL_EVERY == STALL_EVERY / 2 && step < setup.steps;
        let stall = (is_due && !is_idle).then(|| CAUSES[step / STALL_EVERY % CAUSES.len()]);
        let length = setup.pace * 5.0 + rng.random_range(80.0..250.0);

        // Requests come at about the rate at which they leave a full batch, and in lulls at a third of it.
        let rate = setup.max_batch as f64 / if step / 100 % 2 == 0 { 60.0 } else { 180.0 };
        let is_long = stall == Some(StallCause::Prefill);
        if is_idle {
            device.drain(&mut script, &mut truth);
            device.wait(rng.random_range(2.0..30.0) * setup.pace);
        }
        if is_idle || is_long || (step < setup.steps && queue.len() < 4 && rng.random_bool(rate.min(0.9))) {
            let arrived = device.now();
            let chunks = if setup.prefill == Prefill::Chunked && (is_long || rng.random_bool(0.1)) { 3 } else { 1 };
            let chunk = |place| match (is_long, place) {
                (true, _) => length,
                (false, 0) => setup.pace * rng.random_range(0.1..1.0),
                (false, _) => setup.pace * rng.random_range(0.8..1.0),
            };
            let chunks = (0..chunks).map(chunk).collect();
            let job =
                Job { id: script.request(arrived), arrived, chunks, is_long, steps_left: rng.random_range(20..100) };
            truth.tokens.push(Vec::new());
            queue.insert(if is_long { queue.len().min(1) } else { queue.len() }, job);
            device.wait(0.01);
        }

        // A stall is planted on its own, so that it has one cause.
        let has_room = running.len() < setup.max_batch || queue.front().is_some_and(|job| job.is_long);
        let is_quiet = setup.plants_stalls && (step + 2) % STALL_EVERY / 5 == STALL_EVERY / 10 && !running.is_empty();
        let reading =
            queue.front_mut().filter(|job| has_room && job.arrived <= device.now() && (job.is_long || !is_quiet));
        let prompt = reading.map(|job| (job.chunks.pop().unwrap(), job.is_long.then_some(job.id)));
        if let Some((_, Some(id))) = prompt {
            truth.stalls.push(Planted { step, cause: StallCause::Prefill, request: Some(id) });
        }
        let mut served = if prompt.is_some() && setup.prefill == Prefill::Alone { running.len() } else { 0 };
        running.extend(queue.pop_front_if(|job| job.chunks.is_empty()));
        served = served.min(running.len());
        let outputs: Vec<_> =
            running[served..].iter_mut().map(|job| (job.id, count_down(&mut job.steps_left))).collect();
        running.retain(|job| job.steps_left > 0);

        let mut work = setup.pace * (1.0 + outputs.len() as f64 / 256.0 + setup.jitter * rng.random_range(-1.0..1.0));
        work += prompt.map_or(0.0, |(chunk, _)| chunk);
        let mut planted =
            stall.filter(|_| prompt.is_none() && !is_long).map(|cause| Planted { step, cause, request: None });
        match &mut planted {
            Some(Planted { cause: StallCause::Gpu, .. }) => work += length,
            Some(Planted { cause: StallCause::Host, .. }) => device.wait(length),
            Some(Planted { cause: StallCause::Delivery, .. }) => front_end.pause(step, None, length),
            Some(Planted { request, .. }) => {
                *request = Some(outputs[0].0);
                front_end.pause(step, *request, length);
            }
            None => {}
        }
        truth.stalls.extend(planted);
        device.run(work, outputs.len(), prompt.is_some(), &mut script, &mut truth);
        front_end.expect(outputs);
    }
    device.finish(&mut script, &mut truth);
    front_end.write(&mut script, &mut truth);
    if setup.has_neighbour {
        script.add_neighbour(simulate(Setup { has_neighbour: false, ..setup }, seed + 5000).0);
    }
    (script, truth)
}

/// Says whether that was the last.
fn count_down(left: &mut u32) -> bool {
    *left -= 1;
    *left == 0
}
