//! Holds the agent's account of the gaps between tokens against the truth.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenprobe_tests::engine::{Cause, Plant, Span, Token, Truth};

use super::Share;

const PARTS: [&str; 6] = ["queue_s", "gpu_decode_s", "gpu_prefill_s", "gpu_idle_s", "delivery_s", "unattributed_s"];
/// The agent's own limit.
const STALLS_KEPT: usize = 16;

/// What the agent made of the stalls that a planted delay really caused, one for each stream that it held up.
#[derive(Debug, Default)]
pub(super) struct Named {
    pub(super) right: Share,
    pub(super) unknown: usize,
    pub(super) wrong: Vec<String>,
}

pub(super) fn seconds(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

pub(super) fn tokens_of<'a>(request: &Value, truth: &'a Truth) -> Vec<&'a Token> {
    let trace_id = request["trace_id"].as_str().unwrap();
    truth.tokens.iter().filter(|token| token.trace_id == trace_id).collect()
}

/// Each stall is a true gap and the sum of its parts, and the request's parts fill the time up to its last token.
pub(super) fn assert_parts_add_up(request: &Value, tokens: &[&Token]) {
    let sum = |parts: &Value| PARTS.iter().map(|part| seconds(&parts[part])).sum::<f64>();
    let is_between = |time: f64, from: &Token, to: &Token| {
        let (least, most) = (to.write.start.saturating_sub(from.write.end), to.write.end - from.write.start);
        (least.saturating_sub(1000)..=most + 1000).contains(&((time * 1e9) as u64))
    };
    assert_eq!((&request["outcome"], &request["token_events"]), (&"ok".into(), &tokens.len().into()), "{request}");
    for stall in request["stalls"].as_array().unwrap() {
        let (gap, index) = (seconds(&stall["gap_s"]), stall["token_index"].as_u64().unwrap() as usize);
        assert!(is_between(gap, tokens[index - 1], tokens[index]), "no such gap: {stall}");
        assert!((sum(stall) - gap).abs() < 1e-8, "the parts are not the gap: {stall}");
    }
    let streaming = sum(&request["steps"]) - seconds(&request["ttft_s"]);
    assert!(is_between(streaming, tokens[0], tokens[tokens.len() - 1]), "the parts are not the wait: {request}");
}

pub(super) fn judge_stalls(request: &Value, tokens: &[&Token], truth: &Truth, named: &mut BTreeMap<Cause, Named>) {
    let stalls = request["stalls"].as_array().unwrap();
    for (index, gap) in true_stalls(tokens) {
        let Some(plant) = plant_behind(gap, &tokens[0].trace_id, truth) else { continue };
        let stall = stalls.iter().find(|stall| stall["token_index"] == index).unwrap_or(&Value::Null);
        let blames_right =
            plant.cause != Cause::Prefill || stall["blamed_trace_id"].as_str() == plant.trace_id.as_deref();
        let is_right = stall["cause"] == serde_json::to_value(plant.cause).unwrap() && blames_right;

        let named = named.entry(plant.cause).or_default();
        named.right.add(is_right);
        if stall["cause"] == "unknown" {
            named.unknown += 1;
        } else if !is_right {
            named.wrong.push(format!("token {index} of {}, after {plant:?}: {stall}", tokens[0].trace_id));
        }
    }
}

/// The gaps that are stalls by their definition wherever in its write each token is stamped, by the token that ends each.
fn true_stalls(tokens: &[&Token]) -> Vec<(u64, Span)> {
    let across_steps = tokens.windows(2).filter(|pair| pair[0].step != pair[1].step);
    let mut longest: Vec<_> = across_steps.map(|pair| pair[1].write.end - pair[0].write.start).collect();
    longest.sort_unstable();
    let Some(&median) = longest.get(longest.len() / 2) else { return Vec::new() };
    let crowded_out = longest.iter().nth_back(STALLS_KEPT).copied().unwrap_or(0);
    let least = (3 * median).max(median + 50_000_000).max(crowded_out);
    let gaps =
        tokens.windows(2).map(|pair| (pair[1].index, Span { start: pair[0].write.end, end: pair[1].write.start }));
    gaps.filter(|(_, gap)| gap.length() > least).collect()
}

/// The planted delay that took at least two thirds of the gap. A busy machine can add a longer one of its own.
fn plant_behind<'a>(gap: Span, trace_id: &str, truth: &'a Truth) -> Option<&'a Plant> {
    let is_own = |plant: &Plant| plant.cause == Cause::Client && plant.trace_id.as_deref() == Some(trace_id);
    // A stream that fills its socket waits for its client, whatever else goes on.
    let fills_socket = truth.plants.iter().any(is_own);
    let mut plants =
        truth.plants.iter().filter(|plant| if fills_socket { is_own(plant) } else { plant.cause != Cause::Client });
    plants.find(|plant| plant.span.within(gap).length() * 3 >= gap.length() * 2)
}
