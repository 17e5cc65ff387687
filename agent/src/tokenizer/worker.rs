//! One tokenizer, behind queues that never make the pipeline wait.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use anyhow::Result;
use tokenprobe_analysis::RequestId;
use tokenprobe_analysis::tap::{Api, Prompt};
use tracing::warn;

use super::Miss;
use super::budget::Lease;
use super::find::Definition;
use super::sandbox::{Answer, Lane, Question, Sandbox};
use super::window::Stretch;

/// How often a process that crashed or hung is started again.
const RESTARTS: u32 = 3;

/// Its lease bounds the queue that it waits in.
pub(super) struct Job {
    pub(super) work: Work,
    pub(super) asker: Weak<Asker>,
    pub(super) _lease: Lease,
}

pub(super) enum Work {
    Stretch { choice: u32, stretch: Stretch, text: String },
    Request { api: Api, body: Vec<u8>, joiner: char },
    Reply(Api, Vec<u8>),
}

/// Lives as long as its request wants answers, so that a backlog of late jobs costs no time.
pub(super) struct Asker {
    pub(super) id: RequestId,
    pub(super) answers: Sender<(RequestId, Done)>,
}

pub(super) enum Done {
    Stretch { choice: u32, stretch: Stretch, starts: Result<Vec<usize>, Miss> },
    Request(Result<u64, Miss>),
    Reply(Result<u64, Miss>),
}

/// Its threads and its process end when this is dropped.
pub(super) struct Tokenizer {
    lanes: [Sender<Job>; 2],
    runner: Arc<Runner>,
    pub(super) template_trouble: Option<String>,
}

struct Runner {
    /// For the log.
    name: String,
    definition: Definition,
    /// With the restarts that are left.
    sandbox: Mutex<Option<(Arc<Sandbox>, u32)>>,
    has_failed: AtomicBool,
    template_warning: Once,
}

impl Tokenizer {
    pub(super) fn start(name: String, definition: Definition) -> Result<Arc<Self>> {
        let mut sandbox = Sandbox::start(&definition)?;
        let template_trouble = sandbox.template_trouble.take();
        let runner = Arc::new(Runner {
            name,
            definition,
            sandbox: Mutex::new(Some((Arc::new(sandbox), RESTARTS))),
            has_failed: AtomicBool::new(false),
            template_warning: Once::new(),
        });
        let start = |lane| {
            let ((jobs, queue), runner) = (mpsc::channel(), Arc::clone(&runner));
            std::thread::Builder::new().name("tokenizer".into()).spawn(move || runner.serve(lane, &queue)).map(|_| jobs)
        };
        Ok(Arc::new(Self { lanes: [start(Lane::Streams)?, start(Lane::Bodies)?], runner, template_trouble }))
    }

    pub(super) fn works(&self) -> bool {
        !self.runner.has_failed.load(Ordering::Relaxed)
    }

    pub(super) fn submit(&self, job: Job) {
        let lane = if matches!(job.work, Work::Stretch { .. }) { Lane::Streams } else { Lane::Bodies };
        // If that thread is gone, the request's deadline passes.
        let _ = self.lanes[lane as usize].send(job);
    }
}

impl Runner {
    fn serve(&self, lane: Lane, queue: &Receiver<Job>) {
        for job in queue.iter().filter(|job| job.asker.strong_count() > 0) {
            let done = match job.work {
                Work::Stretch { choice, stretch, text } => {
                    let starts = self.ask(lane, &Question::Starts(text)).and_then(|answer| match answer {
                        Answer::Starts(starts) if starts.is_sorted() => Ok(starts),
                        _ => Err(Miss::TokenizerFailed),
                    });
                    Done::Stretch { choice, stretch, starts }
                }
                Work::Request { api, body, joiner } => Done::Request(self.count(lane, api.read_prompt(&body), joiner)),
                Work::Reply(api, body) => {
                    let texts = api.read_reply_texts(&body);
                    Done::Reply(self.count(
                        lane,
                        texts.map(|texts| Prompt::Texts { texts, add_special_tokens: false }),
                        '\n',
                    ))
                }
            };
            if let Some(asker) = job.asker.upgrade() {
                let _ = asker.answers.send((asker.id, done));
            }
        }
    }

    fn count(&self, lane: Lane, prompt: Option<Prompt>, joiner: char) -> Result<u64, Miss> {
        match self.ask(lane, &Question::Count(prompt.ok_or(Miss::TextUnseen)?, joiner))? {
            Answer::Count(tokens) => Ok(tokens),
            Answer::TemplateFailed { line } => {
                self.template_warning.call_once(|| {
                    let place = line.map(|line| format!(" at line {line}")).unwrap_or_default();
                    warn!("the chat template of {} failed{place}: such requests get no input count", self.name);
                });
                Err(Miss::TemplateFailed)
            }
            Answer::Missed(miss) => Err(miss),
            Answer::Starts(_) => Err(Miss::TokenizerFailed),
        }
    }

    fn ask(&self, lane: Lane, question: &Question) -> Result<Answer, Miss> {
        let current = || self.sandbox.lock().unwrap_or_else(PoisonError::into_inner);
        let (sandbox, restarts) = current().clone().ok_or(Miss::TokenizerFailed)?;
        sandbox.ask(lane, question).map_err(|_| {
            let mut current = current();
            // The other lane may have noticed first.
            if current.take_if(|(running, _)| Arc::ptr_eq(running, &sandbox)).is_some() {
                drop(sandbox);
                *current = self.restart(restarts);
            }
            Miss::TokenizerFailed
        })
    }

    fn restart(&self, restarts: u32) -> Option<(Arc<Sandbox>, u32)> {
        let again =
            restarts.checked_sub(1).and_then(|left| Some((Sandbox::start(&self.definition).ok()?.into(), left)));
        self.has_failed.store(again.is_none(), Ordering::Relaxed);
        let next = if again.is_some() { "it was started again" } else { "it is given up, and counts are estimated" };
        warn!("the tokenizer {} crashed, or took too much time or memory; {next}", self.name);
        again
    }
}
