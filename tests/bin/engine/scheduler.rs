//! Continuous batching: each step decodes for every running request, and reads prompts in the order in which they came.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{mem, process};

use serde::{Deserialize, Serialize};
use tokenprobe_tests::engine::{Cause, Fact, LONG_PROMPT, MAX_BATCH, Order, Plant, now};
use zerocopy::IntoBytes;

use crate::channel::Channel;
use crate::rank::{InFlight, Rank, Work};
use crate::{SETTINGS, STALL, log, pause};

const EMPTY_STEP: Duration = Duration::from_millis(9);
const EACH_STREAM: Duration = Duration::from_micros(90);
const EACH_PROMPT_TOKEN: Duration = Duration::from_micros(100);
const JITTER: f64 = 0.08;
/// A request's order is carried out when it has been in this many steps.
const ORDER_DUE: u64 = 4;

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) id: u64,
    pub(crate) trace_id: String,
    pub(crate) prompt_tokens: usize,
    pub(crate) max_steps: u64,
    pub(crate) order: Option<Order>,
}

/// What a step gave.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outputs {
    pub(crate) handed_over: u64,
    pub(crate) usual_step: Duration,
    pub(crate) order: Option<Order>,
    pub(crate) outputs: Vec<Output>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Output {
    pub(crate) id: u64,
    pub(crate) step: u64,
    pub(crate) tokens: u32,
    pub(crate) is_last: bool,
}

struct Scheduler {
    rank: Rank,
    followers: Vec<Channel>,
    shared_gpu: File,
    waiting: VecDeque<Job>,
    /// Each with the number of steps that have given it tokens.
    running: Vec<(Job, u64)>,
    step: u64,
}

pub(crate) fn run(mut api: Channel) {
    let mut followers: Vec<_> =
        (1..=SETTINGS.pattern.followers).map(|gpu| Channel::to_child("follower", gpu)).collect();
    let rank = Rank::load(true);
    followers.iter_mut().for_each(Channel::receive::<()>);
    api.send(&());

    let shared_gpu = File::options().read(true).write(true).open(&SETTINGS.shared_gpu).expect("the test made it");
    let mut scheduler =
        Scheduler { rank, followers, shared_gpu, waiting: VecDeque::new(), running: Vec::new(), step: 0 };
    let mut in_flight = None;
    loop {
        while api.has_message() || (scheduler.is_idle() && in_flight.is_none()) {
            scheduler.waiting.push_back(api.receive());
        }
        let mut due = (!scheduler.is_idle()).then(|| scheduler.launch_step());
        if SETTINGS.pattern.overlapped {
            mem::swap(&mut due, &mut in_flight);
        }
        if let Some((pass, outputs)) = due {
            scheduler.rank.wait(pass);
            api.send(&Outputs { handed_over: now(), ..outputs });
        }
    }
}

impl Scheduler {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    fn launch_step(&mut self) -> (InFlight, Outputs) {
        self.step += 1;
        let order = self.running.iter_mut().find_map(|(job, steps)| job.order.take_if(|_| *steps >= ORDER_DUE));
        if order == Some(Order::PauseEngine) {
            pause(Cause::Host);
        }
        let (prompt_tokens, long_prompt) = self.read_prompts();
        let outputs = self.decode(order == Some(Order::FinishAll));

        let usual_step = EMPTY_STEP + EACH_STREAM * outputs.len() as u32;
        let mut takes = usual_step.mul_f64(1.0 + rand::random_range(-JITTER..JITTER));
        takes += EACH_PROMPT_TOKEN * prompt_tokens as u32;
        let slow = order == Some(Order::SlowStep);
        takes += if slow { STALL } else { Duration::ZERO };
        takes += self.time_slices_of_others(takes).min(usual_step);
        let work = Work { step: self.step, batch_size: outputs.len(), reads_prompt: prompt_tokens > 0, takes };

        self.followers.iter().for_each(|follower| follower.send(&work));
        let pass = self.rank.launch(work, |own_end| {
            let end = self.followers.iter_mut().map(Channel::receive).fold(own_end, u64::max);
            self.followers.iter().for_each(|follower| follower.send(&end));
            end
        });
        if slow || long_prompt.is_some() {
            let cause = if slow { Cause::Gpu } else { Cause::Prefill };
            log(Fact::Plant(Plant { cause, span: pass.on_device, trace_id: long_prompt }));
        }
        (pass, Outputs { handed_over: 0, usual_step, order, outputs })
    }

    /// How many prompt tokens the step reads, and whose they are if they are enough for a stall.
    fn read_prompts(&mut self) -> (usize, Option<String>) {
        let (mut read, mut long_prompt) = (0, None);
        while read < SETTINGS.pattern.chunk
            && self.running.len() < MAX_BATCH
            && let Some(job) = self.waiting.front_mut()
        {
            let chunk = job.prompt_tokens.min(SETTINGS.pattern.chunk - read);
            job.prompt_tokens -= chunk;
            read += chunk;
            if chunk >= LONG_PROMPT {
                long_prompt = Some(job.trace_id.clone());
            }
            self.running.extend(self.waiting.pop_front_if(|job| job.prompt_tokens == 0).map(|job| (job, 0)));
        }
        (read, long_prompt)
    }

    fn decode(&mut self, finish_all: bool) -> Vec<Output> {
        let mut outputs = Vec::new();
        self.running.retain_mut(|(job, steps)| {
            let most = if *steps == 0 { 1 } else { SETTINGS.pattern.most_tokens_a_step };
            *steps += 1;
            let is_last = finish_all || *steps == job.max_steps;
            outputs.push(Output { id: job.id, step: self.step, tokens: rand::random_range(1..=most), is_last });
            !is_last
        });
        outputs
    }

    /// A GPU takes turns between processes, which stretches the work of each while another has some left.
    fn time_slices_of_others(&self, takes: Duration) -> Duration {
        let mut last = [0_u64; 2];
        self.shared_gpu.read_at(last.as_mut_bytes(), 0).expect("it is readable");
        let ([user, until], own) = (last, [process::id().into(), now() + takes.as_nanos() as u64]);
        self.shared_gpu.write_all_at(own.as_bytes(), 0).expect("it is writable");
        Duration::from_nanos(if user == own[0] { 0 } else { until.saturating_sub(now()) })
    }
}
