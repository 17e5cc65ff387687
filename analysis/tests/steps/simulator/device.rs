//! An engine's host thread and its GPUs, and what each source sees of them.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokenprobe_analysis::Pid;
use tokenprobe_analysis::gpu::{Function, Work};

use super::{Setup, Truth};
use crate::script::{API, ENGINE, Script};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Source {
    Cupti,
    Light,
    Uprobes,
    Wire,
}

impl Source {
    fn is_shim(self) -> bool {
        matches!(self, Self::Cupti | Self::Light)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Launch {
    Eager,
    /// One graph for decode, and pieces for a step with a prompt in it.
    Graph,
    Piecewise,
    /// One graph for decode, and for a prompt eager kernels that take as long to launch as to run.
    EagerPrompts,
}

const COMPUTE_STREAM: u64 = 1;
const COPY_STREAM: u64 = 2;

pub(super) struct Device {
    setup: Setup,
    rng: SmallRng,
    host: f64,
    gpu_free: f64,
    /// The steps whose results the host has not collected, with when they will be ready.
    in_flight: Vec<(usize, f64)>,
    steps: usize,
}

impl Device {
    pub(super) fn new(setup: Setup, seed: u64, script: &mut Script) -> Self {
        ranks(setup.ranks).skip(1).for_each(|pid| script.process(pid, &[API]));
        Self { setup, rng: SmallRng::seed_from_u64(!seed), host: 10.0, gpu_free: 0.0, in_flight: Vec::new(), steps: 0 }
    }

    pub(super) fn now(&self) -> f64 {
        self.host
    }

    pub(super) fn wait(&mut self, time: f64) {
        self.host += time;
    }

    pub(super) fn run(&mut self, work: f64, batch: usize, has_prompt: bool, script: &mut Script, truth: &mut Truth) {
        self.host += self.setup.pace * self.rng.random_range(0.02..0.1);
        let pieces = match self.setup.launch {
            Launch::Graph | Launch::EagerPrompts if !has_prompt => 1,
            _ => 3,
        };
        self.launch(Work::Kernels { count: 4 }, 0.02, script, truth);
        for id in 0..pieces {
            let is_host_bound = self.setup.launch == Launch::EagerPrompts && has_prompt;
            let is_eager = is_host_bound || self.setup.launch == Launch::Eager;
            let piece = if is_eager { Work::Kernels { count: 200 } } else { Work::Graph { id } };
            self.launch(piece, work / f64::from(pieces), script, truth);
            if is_host_bound {
                self.host = self.host.max(self.gpu_free - 0.1);
            }
            self.launch(Work::Kernels { count: 3 }, 0.02, script, truth);
        }

        // The ids and then their counts, on a side stream, so that the next step need not wait for them.
        let start = self.gpu_free.max(self.host);
        let has_shim = self.setup.source.is_shim();
        for (copy, unit) in [(0.0, 8), (0.02, 4)] {
            let bytes = unit * batch as u64;
            for pid in self.copiers().filter(|_| has_shim) {
                let ran = self.timed((start + copy, start + copy + 0.01));
                script.activity(pid, Work::CopyToHost { bytes }, Some(self.host), ran);
            }
            self.call(Function::CopyToHostAsync { bytes, stream: COPY_STREAM }, None, script);
        }
        self.call(Function::EventRecord { event: self.steps as u64 % 2, stream: COPY_STREAM }, None, script);
        self.in_flight.push((self.steps, start + 0.01));
        self.steps += 1;
        if self.in_flight.len() > usize::from(self.setup.overlap) {
            self.collect(script, truth);
        }
    }

    pub(super) fn drain(&mut self, script: &mut Script, truth: &mut Truth) {
        while !self.in_flight.is_empty() {
            self.collect(script, truth);
        }
    }

    pub(super) fn finish(&mut self, script: &mut Script, truth: &mut Truth) {
        self.drain(script, truth);
        if self.setup.source.is_shim() {
            for rank in 0..self.setup.ranks {
                let times_kernels = self.setup.source == Source::Cupti;
                script.shim(Pid(ENGINE.0 + rank), &format!("GPU-{rank}"), times_kernels, self.host + 1000.0);
            }
        }
    }

    fn launch(&mut self, work: Work, length: f64, script: &mut Script, truth: &mut Truth) {
        let start = self.gpu_free.max(self.host);
        self.gpu_free = start + length;
        truth.gpu_time += length * f64::from(self.setup.ranks);
        let is_graph = matches!(work, Work::Graph { .. });
        for pid in ranks(self.setup.ranks) {
            let ran = self.timed((start, self.gpu_free));
            match self.setup.source {
                Source::Cupti => script.activity(pid, work, is_graph.then_some(self.host), ran),
                Source::Light => script.activity(pid, work, Some(self.host), ran.filter(|_| is_graph)),
                Source::Uprobes if is_graph => {
                    script.call(pid, Function::GraphLaunch { graph: 9, stream: COMPUTE_STREAM }, self.host, None);
                }
                Source::Uprobes | Source::Wire => {}
            }
        }
        let is_eager = work == Work::Kernels { count: 200 };
        self.host += if is_eager { self.setup.pace * self.rng.random_range(0.1..0.2) } else { 0.01 };
    }

    fn collect(&mut self, script: &mut Script, truth: &mut Truth) {
        let (step, ready) = self.in_flight.remove(0);
        let returned = self.host.max(ready + 0.02) + self.rng.random_range(0.005..0.05);
        self.call(Function::EventWait { event: step as u64 % 2 }, Some(returned), script);
        truth.ready.push((ready, returned));
    }

    fn call(&mut self, function: Function, returned: Option<f64>, script: &mut Script) {
        if self.setup.source == Source::Uprobes {
            self.copiers().for_each(|pid| script.call(pid, function, self.host, returned));
        }
        self.host = returned.unwrap_or(self.host + 0.005);
    }

    fn copiers(&self) -> impl Iterator<Item = Pid> + use<> {
        ranks(if self.setup.all_ranks_copy { self.setup.ranks } else { 1 })
    }

    fn timed(&mut self, ran: (f64, f64)) -> Option<(f64, f64)> {
        (!self.rng.random_bool(self.setup.untimed)).then_some(ran)
    }
}

fn ranks(count: u32) -> impl Iterator<Item = Pid> {
    (0..count).map(|rank| Pid(ENGINE.0 + rank))
}
