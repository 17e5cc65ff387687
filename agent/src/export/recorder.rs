//! `--record`: writes a [recording](crate::recording), and marks in it where events were lost.

use std::path::Path;

use tokenprobe_analysis::Event;

use super::json::push_line;
use super::line_file::LineFile;
use super::queue::{Draining, Limits, Names, Queue, Queues};
use crate::recording::{Header, Marker};

const NAMES: Names = Names { queue: "recording", full: "recording_queue_full", failed: "recording_write_failed" };
const LIMITS: Limits = Limits::of_lines(65_536);

pub(super) struct Recorder {
    queue: Queue<Entry>,
    /// Since the last event that found room.
    dropped: u64,
}

struct Entry {
    dropped_before: u64,
    /// `None` ends the recording.
    event: Option<Event>,
}

impl Recorder {
    pub(super) fn open(path: &Path, queues: &Queues) -> anyhow::Result<Self> {
        let mut file = LineFile::replace(path)?;
        let mut header = Vec::new();
        push_line(&mut header, &Header::current())?;
        file.write(&header)?;
        Self::start(queues, LIMITS, move |lines| file.write(lines))
    }

    fn start(
        queues: &Queues,
        limits: Limits,
        mut write: impl FnMut(&[u8]) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let mut unwritten = 0;
        let queue = queues.start(&NAMES, limits, move |mut entries: Vec<Entry>| {
            entries[0].dropped_before += std::mem::take(&mut unwritten);
            encode(&entries).and_then(|lines| write(&lines)).inspect_err(|_| {
                unwritten = entries.iter().map(|entry| entry.dropped_before + 1).sum();
            })
        })?;
        Ok(Self { queue, dropped: 0 })
    }

    pub(super) fn record(&mut self, event: &Event) {
        let queued = self.queue.push(Entry { dropped_before: self.dropped, event: Some(event.clone()) });
        self.dropped = if queued { 0 } else { self.dropped + 1 };
    }

    pub(super) fn close(self) -> Draining {
        self.queue.close(Some(Entry { dropped_before: self.dropped, event: None }))
    }
}

fn encode(entries: &[Entry]) -> anyhow::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for entry in entries {
        if entry.dropped_before > 0 {
            push_line(&mut lines, &Marker::Dropped { events: entry.dropped_before })?;
        }
        match &entry.event {
            Some(event) => push_line(&mut lines, event)?,
            None => push_line(&mut lines, &Marker::End {})?,
        }
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokenprobe_analysis::Timestamp;

    use super::super::queue::WhenFull;
    use super::super::queue::tests::queues;
    use super::*;

    #[test]
    fn events_lost_to_a_full_queue_or_a_full_disk_are_owned_up_to_where_they_were() {
        let (offer, offered) = mpsc::channel();
        let (answer, answers) = mpsc::channel();
        let limits = Limits { capacity: 2, batch: 1, ..LIMITS };
        let mut recorder = Recorder::start(&queues(WhenFull::Drop), limits, move |lines| {
            offer.send(String::from_utf8(lines.to_vec())?)?;
            answers.recv()?
        })
        .unwrap();
        let mut tick = |nanos| recorder.record(&Event::Tick(Timestamp::from_nanos(nanos)));
        let next_write_after = |result| answer.send(result).map(|()| offered.recv().unwrap()).unwrap();

        tick(1);
        assert_eq!(offered.recv().unwrap(), "{\"tick\":1}\n");
        (2..=6).for_each(&mut tick);
        assert_eq!(next_write_after(Err(anyhow::anyhow!("full"))), "{\"dropped\":{\"events\":1}}\n{\"tick\":2}\n");
        assert_eq!(next_write_after(Ok(())), "{\"tick\":3}\n");
        (7..=9).for_each(&mut tick);
        let _draining = recorder.close();
        assert_eq!(next_write_after(Ok(())), "{\"dropped\":{\"events\":3}}\n{\"tick\":7}\n");
        assert_eq!(next_write_after(Ok(())), "{\"tick\":8}\n");
        assert_eq!(next_write_after(Ok(())), "{\"dropped\":{\"events\":1}}\n{\"end\":{}}\n");
    }
}
