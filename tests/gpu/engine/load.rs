//! The requests that a simulated server gets. Each waits for the one before it, so a slow machine only stretches them.

use serde_json::{Value, json};
use tokenprobe_tests::client::Call;
use tokenprobe_tests::engine::{LONG_PROMPT, MAX_BATCH, Order};

/// Long enough for an order to be carried out, and for the server to recover from it.
const SHORT_REPLY: u64 = 10;

/// Stalls of each cause in a small batch and in a large one, a full batch with a queue, and a front end that falls
/// two steps behind and catches up.
pub(super) fn everything(port: u16) -> usize {
    let mut client = Client::new(port);
    client.open(3);
    client.plant_stalls();
    client.finish_all();

    client.open(12);
    client.plant_stalls();
    client.overfill_batch();
    for lag in [2.0, 0.0] {
        client.ask(json!({"order": Order::Lag(lag), "max_steps": 28}));
    }
    client.finish_all();
    client.sent
}

/// Streams side by side for about a hundred steps.
pub(super) fn steady(port: u16) -> usize {
    let mut client = Client::new(port);
    client.open(3);
    client.ask(json!({"max_steps": 100}));
    client.finish_all();
    client.sent
}

struct Client {
    port: u16,
    /// Their sockets have room for all that they will get, so nobody has to read them meanwhile.
    open: Vec<Call>,
    sent: usize,
}

impl Client {
    fn new(port: u16) -> Self {
        Self { port, open: Vec::new(), sent: 0 }
    }

    /// Starts streams that go on until they are told to finish, and lets them settle.
    fn open(&mut self, streams: usize) {
        for _ in 0..streams {
            let call = self.send(short_prompt(), json!({}));
            self.open.push(call);
        }
        self.ask(json!({"max_steps": SHORT_REPLY}));
    }

    fn plant_stalls(&mut self) {
        let unread = self.send(short_prompt(), json!({"logprobs": true, "max_steps": 5 * SHORT_REPLY}));
        for order in [Order::SlowStep, Order::PauseEngine] {
            self.ask(json!({"order": order, "max_steps": SHORT_REPLY}));
        }
        self.send(2 * LONG_PROMPT, json!({"max_steps": SHORT_REPLY})).finish().unwrap();
        unread.finish().unwrap();
        self.ask(json!({"order": Order::PauseFrontEnd, "max_steps": 2 * SHORT_REPLY}));
    }

    fn overfill_batch(&mut self) {
        let crowd = MAX_BATCH + 4 - self.open.len();
        let reply = || json!({"max_steps": rand::random_range(2 * SHORT_REPLY..3 * SHORT_REPLY)});
        let calls: Vec<_> = (0..crowd).map(|_| self.send(short_prompt(), reply())).collect();
        calls.into_iter().for_each(|call| _ = call.finish().unwrap());
    }

    fn finish_all(&mut self) {
        self.ask(json!({"order": Order::FinishAll}));
        self.open.drain(..).for_each(|call| _ = call.finish().unwrap());
    }

    fn ask(&mut self, body: Value) {
        self.send(short_prompt(), body).finish().unwrap();
    }

    fn send(&mut self, prompt_tokens: usize, mut body: Value) -> Call {
        body["messages"] = json!([{"role": "user", "content": vec!["a"; prompt_tokens].join(" ")}]);
        (body["model"], body["stream"]) = ("simulated".into(), true.into());
        self.sent += 1;
        Call::send(self.port, "/v1/chat/completions", &[], &body).unwrap()
    }
}

fn short_prompt() -> usize {
    rand::random_range(4..30)
}
