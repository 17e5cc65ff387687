//! Counts from a tokenizer, with one that the test makes: each word and each mark is a token.

mod counting;
mod finding;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokenprobe_tests::puppet::Puppet;
use tokenprobe_tests::{Agent, free_port};

use crate::scene::{Connection, LAST_CHUNK, PUPPET, STREAM_HEAD, Server, done, post, reported, token};

/// Two tokens around each message, and one to open the reply.
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}assistant{% endif %}";

fn write_model(folder: &Path, template: &str) {
    let end = json!({"id": 1, "content": "<|end|>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let tokenizer = json!({
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [end],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["<|end|>", 1], "sep": ["<|end|>", 1]},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "<|end|>": 1}, "unk_token": "?"},
    });
    let config = json!({"eos_token": "<|end|>", "chat_template": template});
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
}

fn model(template: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path(), template);
    folder
}

/// A server whose command line has these words, which it ignores.
fn server_with(configure: impl FnOnce(&mut Command) -> &mut Command) -> Server {
    Server::listen(Puppet::start(configure(&mut Command::new(PUPPET))), ([127, 0, 0, 1], free_port()).into(), 128)
}

fn trace(server: &Server, tokenizers: &[&str]) -> Agent {
    let flags = tokenizers.iter().flat_map(|value| ["--tokenizer", value]);
    Agent::start_with(|command| command.args(["--pid", &server.puppet.pid()]).args(flags))
}

fn traced_with(template: &str) -> (Server, Agent) {
    let server = Server::start();
    let agent = trace(&server, &[model(template).path().to_str().unwrap()]);
    (server, agent)
}

fn chat(model: &str, content: impl Into<Value>) -> Value {
    json!({"model": model, "stream": true, "max_tokens": 4096, "messages": [{"role": "user", "content": content.into()}]})
}

fn open(server: &mut Server, request: &Value) -> Connection {
    let connection = server.connect();
    server.receive(&connection, post(&request.to_string()));
    server.send(&connection, STREAM_HEAD);
    connection
}

/// Streams these pieces, stops by itself, and gives the agent's record.
#[track_caller]
fn stream(server: &mut Server, agent: &Agent, request: &Value, pieces: &[&str]) -> Value {
    let connection = open(server, request);
    pieces.iter().for_each(|piece| server.send(&connection, &token(piece)));
    server.send(&connection, &(done() + LAST_CHUNK));
    reported(agent, request["model"].as_str().unwrap())
}

/// A prompt of 5 tokens, and 4 tokens in 2 events.
#[track_caller]
fn greet(server: &mut Server, agent: &Agent, model: &str) -> String {
    counts(&stream(server, agent, &chat(model, "Hi there"), &["Good day", "!"]))
}

const COUNTED: &str = "5 tokenizer, 4 tokenizer";
const OUTPUT_COUNTED: &str = "null null, 4 tokenizer";
const ESTIMATED: &str = "null null, 2 events";

/// The input and output counts, with their sources.
fn counts(request: &Value) -> String {
    let count = |name: &str| format!("{} {}", request[name], request[format!("{name}_source")]).replace('"', "");
    format!("{}, {}", count("input_tokens"), count("output_tokens"))
}
