//! The agent's figures and the client's, side by side.

use std::fmt::Write;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokenprobe_tests::client::Reply;

const NAME: usize = 12;
const CELL: usize = 9;

struct Column {
    title: &'static str,
    /// Where it is in the agent's JSON line.
    pointer: &'static str,
    /// Who else knows it, and what they say.
    witness: &'static str,
    witnessed: fn(&Reply) -> Value,
}

const COLUMNS: [Column; 5] = [
    Column {
        title: "input tokens",
        pointer: "/input_tokens",
        witness: "server",
        witnessed: |reply| reply.usage["prompt_tokens"].clone(),
    },
    Column {
        title: "output tokens",
        pointer: "/output_tokens",
        witness: "server",
        witnessed: |reply| reply.usage["completion_tokens"].clone(),
    },
    Column { title: "TTFT, ms", pointer: "/ttft_s", witness: "client", witnessed: |reply| seconds(reply.ttft()) },
    Column {
        title: "mean gap, ms",
        pointer: "/tbt_s/mean",
        witness: "client",
        witnessed: |reply| seconds(reply.gaps().sum::<Duration>().checked_div(reply.gaps().count() as u32)),
    },
    Column {
        title: "longest gap, ms",
        pointer: "/tbt_s/max",
        witness: "client",
        witnessed: |reply| seconds(reply.gaps().max()),
    },
];

fn seconds(time: Option<Duration>) -> Value {
    time.map(|time| time.as_secs_f64()).into()
}

/// A count as it is, and seconds as milliseconds.
fn cell(value: &Value) -> String {
    match (value.as_u64(), value.as_f64()) {
        (Some(count), _) => count.to_string(),
        (_, Some(seconds)) => format!("{:.2}", seconds * 1e3),
        _ => "-".to_owned(),
    }
}

/// One row for each of `names` and `replies`, and under them the stalls whose cause the agent found.
pub(super) fn render(title: &str, names: &[String], replies: &[Reply], requests: &[Value]) -> Result<String> {
    let mut text = format!("{title}, as the agent saw it from the kernel and as its clients did\n\n");
    let mut row = |name: &str, cells: &dyn Fn(&Column) -> String| {
        writeln!(text, "{name:NAME$}{}", COLUMNS.iter().map(cells).collect::<String>())
    };
    row("", &|column| format!("{:>1$}", column.title, 2 * CELL))?;
    row("", &|column| format!("{:>CELL$}{:>CELL$}", "agent", column.witness))?;
    let mut stalls = String::new();
    for (name, reply) in names.iter().zip(replies) {
        let request = reply.find_in(requests)?;
        row(name, &|column| {
            let agent = cell(request.pointer(column.pointer).unwrap_or_default());
            format!("{agent:>CELL$}{:>CELL$}", cell(&(column.witnessed)(reply)))
        })?;
        for stall in request["stalls"].as_array().into_iter().flatten() {
            if let Some(blamed) = replies.iter().position(|other| stall["blamed_trace_id"] == other.trace_id) {
                let (gap, token, blamed) = (cell(&stall["gap_s"]), &stall["token_index"], &names[blamed]);
                writeln!(stalls, "  {name} waited {gap} ms for token {token}: the server was reading \"{blamed}\"")?;
            }
        }
    }
    if !stalls.is_empty() {
        write!(text, "\nWhy were tokens late? The agent says:\n{stalls}")?;
    }
    Ok(text)
}
