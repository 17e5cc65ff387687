//! The calls into libcuda that one GPU's part in a step is made of, in the order in which real engines make them.

use std::time::Duration;
use std::{mem, process, thread};

use serde::{Deserialize, Serialize};
use tokenprobe_tests::cuda::{Cuda, Handle, Ran};
use tokenprobe_tests::engine::{Fact, Launch, MAX_BATCH, Pass, Span, now};

use crate::channel::Channel;
use crate::{SETTINGS, log};

const LAYERS: u32 = 6;
const KERNELS_A_LAYER: u32 = 8;
/// The time that the host needs to launch one layer eagerly.
const EAGER_LAYER: Duration = Duration::from_micros(900);
const SMALL_KERNEL: Duration = Duration::from_micros(20);
const COPY: Duration = Duration::from_micros(5);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Work {
    pub(crate) step: u64,
    pub(crate) batch_size: usize,
    pub(crate) reads_prompt: bool,
    pub(crate) takes: Duration,
}

pub(crate) struct InFlight {
    pub(crate) on_device: Span,
    pass: Pass,
}

pub(crate) struct Rank {
    cuda: Cuda,
    copies: bool,
    stream: Handle,
    side_stream: Handle,
    sampled: Handle,
    /// One for each step in flight.
    copied: [Handle; 2],
    /// For batches of 1, 2, 4 and so on.
    whole_graphs: Vec<Handle>,
    layer_graphs: Vec<Handle>,
}

/// A tensor-parallel rank other than the first.
pub(crate) fn follow(mut leader: Channel) {
    let rank = Rank::load(SETTINGS.pattern.followers_copy);
    leader.send(&());
    let mut in_flight = None;
    loop {
        let mut due = Some(rank.launch(leader.receive(), |own_end| {
            leader.send(&own_end);
            leader.receive()
        }));
        if SETTINGS.pattern.overlapped && rank.copies {
            mem::swap(&mut due, &mut in_flight);
        }
        due.into_iter().for_each(|pass| rank.wait(pass));
    }
}

impl Rank {
    pub(crate) fn load(copies: bool) -> Self {
        let cuda = Cuda::load(&SETTINGS.libcuda);
        Cuda::load(&SETTINGS.cupti);
        assert_eq!(cuda.init(), 0);
        log(Fact::Loaded(process::id()));
        let stream = cuda.stream();
        let capture = |graphs, kernels: u32| {
            let graphs = if SETTINGS.pattern.launch == Launch::Eager { 0 } else { graphs };
            (0..graphs).map(|_| cuda.capture_graph(stream, kernels.into())).collect()
        };
        Self {
            copies,
            stream,
            side_stream: cuda.stream(),
            sampled: cuda.event(),
            copied: [cuda.event(), cuda.event()],
            whole_graphs: capture(MAX_BATCH.ilog2() + 1, LAYERS * KERNELS_A_LAYER),
            layer_graphs: capture(LAYERS, KERNELS_A_LAYER),
            cuda,
        }
    }

    /// `meet` is told when this rank's forward pass ends, and says when that of the slowest rank does.
    pub(crate) fn launch(&self, work: Work, meet: impl FnOnce(u64) -> u64) -> InFlight {
        let Work { step, batch_size, .. } = work;
        let bytes = 8 * batch_size.max(1) as u64;
        self.cuda.copy_to_device(bytes, self.stream, COPY);
        let mut ran = vec![self.kernel(SMALL_KERNEL)];
        ran.extend(self.forward(work));
        if SETTINGS.pattern.followers > 0 {
            // A collective kernel runs until the last rank has joined it.
            let own_end = self.cuda.last_work().end;
            let waits = meet(own_end).saturating_sub(own_end.max(now()));
            ran.push(self.kernel(SMALL_KERNEL + Duration::from_nanos(waits)));
        }
        ran.extend([self.kernel(SMALL_KERNEL), self.kernel(SMALL_KERNEL)]);

        let on_device = Span { start: ran[0].start, end: self.cuda.last_work().end };
        let busy = ran.iter().map(|ran| ran.end - ran.start).sum();
        let ready = self.copies.then(|| self.copy_result(step, bytes).end);
        InFlight {
            on_device,
            pass: Pass { step, pid: process::id(), batch_size, began: on_device.start, busy, ready, wait: None },
        }
    }

    pub(crate) fn wait(&self, InFlight { mut pass, .. }: InFlight) {
        let wait = || match SETTINGS.pattern.overlapped {
            true => self.cuda.wait_for_event(self.copied[pass.step as usize % 2]),
            false => self.cuda.wait_for_stream(self.stream),
        };
        pass.wait = self.copies.then(|| Span::of(wait));
        if SETTINGS.pattern.launch == Launch::Eager {
            // The check for stop conditions: a second copy and wait, which are no step.
            self.kernel(SMALL_KERNEL);
            self.cuda.copy_to_host(1, self.stream, COPY);
            self.cuda.wait_for_stream(self.stream);
        }
        log(Fact::Pass(pass));
    }

    fn forward(&self, Work { batch_size, reads_prompt, takes, .. }: Work) -> Vec<Ran> {
        let layer = takes / LAYERS;
        match SETTINGS.pattern.launch {
            Launch::Eager => {
                let launch_layer = |_| {
                    thread::sleep(EAGER_LAYER);
                    (0..KERNELS_A_LAYER).map(|_| self.kernel(layer / KERNELS_A_LAYER))
                };
                (0..LAYERS).flat_map(launch_layer).collect()
            }
            Launch::FullGraph if !reads_prompt => {
                let graph = self.whole_graphs[batch_size.next_power_of_two().ilog2() as usize];
                vec![self.cuda.launch_graph(graph, self.stream, takes)]
            }
            Launch::FullGraph | Launch::Piecewise => {
                let launch_layer =
                    |&graph| [self.cuda.launch_graph(graph, self.stream, layer * 3 / 4), self.kernel(layer / 4)];
                self.layer_graphs.iter().flat_map(launch_layer).collect()
            }
        }
    }

    fn copy_result(&self, step: u64, bytes: u64) -> Ran {
        if !SETTINGS.pattern.overlapped {
            return self.cuda.copy_to_host(bytes, self.stream, COPY);
        }
        self.cuda.record(self.sampled, self.stream);
        self.cuda.stream_wait_event(self.side_stream, self.sampled);
        let ids = self.cuda.copy_to_host(bytes, self.side_stream, COPY);
        // How many tokens each request got.
        self.cuda.copy_to_host(bytes / 2, self.side_stream, COPY);
        self.cuda.record(self.copied[step as usize % 2], self.side_stream);
        ids
    }

    fn kernel(&self, takes: Duration) -> Ran {
        self.cuda.launch_kernel(self.stream, takes)
    }
}
