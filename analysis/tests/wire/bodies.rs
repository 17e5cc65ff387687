//! A capture taken apart into heads and bodies, so that it can be played with other bodies at the same times.

use crate::captures::{Call, Direction, calls, names};
use crate::probe::Probe;
use crate::traffic::{LAST_CHUNK, chunk};

pub(crate) struct Bodies {
    /// Both without their last empty line, and with no header that gives a length.
    pub(crate) request_head: String,
    pub(crate) response_head: String,
    pub(crate) request: Vec<u8>,
    /// What each write added to the body, at its time in milliseconds.
    pub(crate) response: Vec<(f64, Vec<u8>)>,
    pub(crate) is_chunked: bool,
    pub(crate) is_whole: bool,
    pub(crate) started: f64,
    pub(crate) closed: f64,
}

impl Bodies {
    /// Every capture of a single `POST`.
    pub(crate) fn all() -> impl Iterator<Item = (String, Self)> {
        let is_single_post =
            |name: &String| !name.ends_with("keepalive_two") && calls(name)[0].data.starts_with("POST");
        names().into_iter().filter(is_single_post).map(|name| (name.clone(), Self::of(&calls(&name))))
    }

    fn of(calls: &[Call]) -> Self {
        let sent = |direction| calls.iter().filter(move |call| call.dir == direction);
        let [request, response] =
            [Direction::Request, Direction::Response].map(|it| sent(it).map(|call| &*call.data).collect::<String>());
        let [(request_head, request), (response_head, _)] =
            [&request, &response].map(|message| message.split_once("\r\n\r\n").unwrap());
        let is_chunked = response_head.to_lowercase().contains("chunked");

        let (mut place, mut stretches) = (response_head.len() + 4, Vec::new());
        while is_chunked && let Some((size, _)) = response.get(place..).and_then(|rest| rest.split_once("\r\n")) {
            let start = place + size.len() + 2;
            let end = start + usize::from_str_radix(size, 16).unwrap_or(0);
            stretches.push(start..end);
            place = end + 2;
        }
        if !is_chunked {
            stretches.push(place..response.len());
        }
        let mut end = 0;
        let writes = sent(Direction::Response).map(|call| {
            let places = end..end + call.data.len();
            end = places.end;
            let in_body = places.filter(|place| stretches.iter().any(|stretch| stretch.contains(place)));
            (call.millis(), in_body.map(|place| response.as_bytes()[place]).collect())
        });
        Self {
            request_head: without_length(request_head),
            response_head: without_length(response_head),
            request: request.into(),
            response: writes.collect(),
            is_chunked,
            is_whole: response.ends_with(LAST_CHUNK),
            started: calls[0].millis(),
            closed: calls.last().unwrap().millis(),
        }
    }

    /// No socket call moves more than `longest` bytes.
    pub(crate) fn play(&self, longest: usize) -> Probe {
        let mut probe = Probe::new();
        probe.at(self.started).read(format!("{}Content-Length: {}\r\n\r\n", self.request_head, self.request.len()));
        self.request.chunks(longest).for_each(|piece| _ = probe.read(piece));
        let length: usize = self.response.iter().map(|(_, bytes)| bytes.len()).sum();
        let framing =
            if self.is_chunked { "Transfer-Encoding: chunked".to_owned() } else { format!("Content-Length: {length}") };
        probe.at(self.response[0].0).write(format!("{}{framing}\r\n\r\n", self.response_head));
        for (at, bytes) in &self.response {
            probe.at(*at);
            for piece in bytes.chunks(longest) {
                probe.write(if self.is_chunked { chunk(piece) } else { piece.to_vec() });
            }
        }
        if self.is_whole {
            probe.write(LAST_CHUNK);
        }
        probe.at(self.closed).close();
        probe
    }
}

fn without_length(head: &str) -> String {
    let gives_length = |line: &str| ["content-length", "transfer-encoding"].iter().any(|it| line.starts_with(it));
    head.lines().filter(|line| !gives_length(&line.to_lowercase())).flat_map(|line| [line, "\r\n"]).collect()
}
