//! A simulated inference server, which does continuous batching on the libcuda double and logs the truth.
//!
//! ```text
//! client ─ HTTP ─► api ─ Job ─► scheduler ─ Work ─► rank (one for each GPU, the first in the scheduler's process)
//!        ◄─ SSE ── front_end ◄─ Outputs ─┘
//! ```
//!
//! Its argument is `tokenprobe_tests::engine::Settings`. It listens on a free loopback port, loads CUDA at the first
//! `GET /health`, and streams a chat completion for any `POST`.

mod api;
mod channel;
mod front_end;
mod rank;
mod scheduler;

use std::fs::File;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, panic, process, thread};

use tokenprobe_tests::engine::{Cause, Fact, Plant, Settings, Span, run_ahead_of_other_work};

use crate::channel::Channel;

/// How long a planted pause or slow step lasts.
const STALL: Duration = Duration::from_millis(120);

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    serde_json::from_str(&env::args().nth(1).expect("the settings are the first argument")).expect("valid settings")
});

fn main() {
    // A server with a dead thread would keep its test waiting.
    panic::set_hook(Box::new(|panic| {
        eprintln!("the simulated engine {panic}");
        process::abort();
    }));
    run_ahead_of_other_work();
    match env::args().nth(2).as_deref() {
        None => api::serve(),
        Some("scheduler") => scheduler::run(Channel::to_parent()),
        Some("follower") => rank::follow(Channel::to_parent()),
        Some(other) => panic!("has no role `{other}`"),
    }
}

fn log(fact: Fact) {
    static FILE: LazyLock<File> =
        LazyLock::new(|| File::options().create(true).append(true).open(&SETTINGS.truth).expect("a writable log"));
    fact.log(&FILE);
}

fn pause(cause: Cause) {
    log(Fact::Plant(Plant { cause, span: Span::of(|| thread::sleep(STALL)), trace_id: None }));
}
