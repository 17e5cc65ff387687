//! The real tokenizer's counts against those of vLLM and SGLang, on their recorded traffic with the usage taken out.

use serde_json::Value;
use tokenprobe_tests::Agent;
use tokenprobe_tests::player::Player;
use tokenprobe_tests::programs::smollm2;

/// A capture, and the input and output tokens of each of its requests by the server's usage or its metrics page.
type Case = (&'static str, &'static [(u64, u64)]);

/// Both servers gave the same counts.
const OF_BOTH: [Case; 12] = [
    ("chat_nonstream", &[(39, 16)]),
    ("chat_stream", &[(39, 16)]),
    ("chat_stream_usage", &[(39, 16)]),
    ("completions_nonstream", &[(4, 16)]),
    ("completions_stream", &[(4, 16)]),
    ("emoji_cjk", &[(263, 29)]),
    ("eos_early", &[(68, 8)]),
    ("eos_early_no_usage", &[(68, 8)]),
    ("keepalive_two", &[(39, 6), (34, 5)]),
    ("max_tokens_1", &[(39, 1)]),
    ("n2_nonstream", &[(39, 16)]),
    ("n2_stream", &[(39, 16)]),
];
const OTHERS: [Case; 4] = [
    ("vllm/chat_stream_continuous_usage", &[(39, 16)]),
    ("vllm-interval4/chat_stream", &[(39, 16)]),
    ("vllm-interval4/chat_stream_usage", &[(39, 16)]),
    ("sglang/error_unknown_model", &[(39, 2)]),
];
/// Some of their output tokens never reach the wire.
const HIDING: [Case; 4] = [
    ("vllm/tool_call", &[(171, 31)]),
    ("sglang/tool_call", &[(171, 31)]),
    ("vllm/abort", &[(39, 5)]),
    ("sglang/abort", &[(39, 7)]),
];

struct Stage {
    player: Player,
    agent: Agent,
}

impl Stage {
    fn new() -> Self {
        let (player, folder) = (Player::listen().unwrap(), smollm2::folder().unwrap());
        let agent = Agent::start(["--port", &player.port().to_string(), "--tokenizer", folder.to_str().unwrap()]);
        Self { player, agent }
    }

    fn play(&self, name: &str, requests: usize) -> Vec<Value> {
        let before = self.agent.requests().len();
        // A name of the same length leaves the bodies' stated lengths true.
        self.player.play_verbatim(name, |response| response.replace("\"usage\"", "\"other\"")).unwrap();
        self.agent.wait_for_requests(before + requests).split_off(before)
    }

    /// Checks each input count, and gives the output counts: the agent's and the server's.
    fn count(&self, name: &str, expected: &[(u64, u64)]) -> Vec<(u64, u64)> {
        let requests = self.play(name, expected.len());
        let outputs = requests.iter().zip(expected).map(|(request, &(input, output))| {
            let [ours_in, ours_out, events] = ["input_tokens", "output_tokens", "token_events"].map(|it| &request[it]);
            println!("{name:<36} input {ours_in} of {input}, output {ours_out} of {output}, in {events} events");
            assert_eq!([&request["input_tokens_source"], &request["output_tokens_source"]], ["tokenizer"; 2], "{name}");
            assert_eq!(*ours_in, input, "{name}");
            (ours_out.as_u64().unwrap(), output)
        });
        outputs.collect()
    }
}

#[test]
fn input_counts_equal_the_servers_and_output_counts_are_within_a_token_or_two_percent() {
    let stage = Stage::new();
    let of_both = ["vllm", "sglang"].map(|server| OF_BOTH.map(|(case, counts)| (format!("{server}/{case}"), counts)));
    for (name, counts) in of_both.into_iter().flatten().chain(OTHERS.map(|(name, counts)| (name.into(), counts))) {
        for (ours, theirs) in stage.count(&name, counts) {
            assert!(ours.abs_diff(theirs) <= (theirs / 50).max(1), "{name}: {ours} for {theirs}");
        }
    }
}

#[test]
fn tool_calls_and_aborts_have_the_servers_input_count_and_at_most_its_output_count() {
    let stage = Stage::new();
    for (name, counts) in HIDING {
        assert!(stage.count(name, counts).iter().all(|(ours, theirs)| ours <= theirs), "{name}");
    }
}

#[test]
fn events_of_several_tokens_give_the_time_between_tokens() {
    let stage = Stage::new();
    // The tokens of every event but the first. The first emoji takes three.
    for (name, tokens) in [("vllm-interval4/chat_stream", 15), ("vllm/emoji_cjk", 25)] {
        let request = &stage.play(name, 1)[0];
        println!("{name:<36} TBT {} s, TPOT {} s", request["tbt_s"]["mean"], request["tpot_s"]);
        assert_eq!((&request["tbt_source"], &request["tbt_s"]["count"]), (&"tokenizer".into(), &tokens.into()));
    }
}
