//! The listener against peers that behave and peers that do not. Each peer here is the test's own process.

use tempfile::TempDir;
use tokenprobe_abi::shim::{self, Hello, Message, Passive, Record, WELCOME};
use tokenprobe_analysis::Timestamp;
use tokenprobe_analysis::gpu::{Activity, GpuEventKind, Interval, Work};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{self, Receiver};
use zerocopy::IntoBytes;

use super::peer::now;
use super::*;

const TRACING: Message = Message::Tracing { times_kernels: true, cupti_version: 26 };
const CONNECTED: GpuEventKind = GpuEventKind::ShimConnected { times_kernels: true };

struct Listening {
    listener: ShimListener,
    events: Receiver<Vec<GpuEvent>>,
    losses: Losses,
    _folder: TempDir,
}

impl Listening {
    async fn start(selected: bool) -> Self {
        Self::start_within(LIMITS, selected).await
    }

    async fn start_within(limits: Limits, selected: bool) -> Self {
        let (folder, losses) = (TempDir::new().unwrap(), Losses::default());
        let (sender, events) = mpsc::channel(1024);
        let path = folder.path().join("run/shim.sock");
        let listener = ShimListener::bind_within(limits, &path, move |_| selected, sender, &losses).await.unwrap();
        Self { listener, events, losses, _folder: folder }
    }

    /// The connection, if the listener welcomed it.
    async fn greet(&self, hello: Hello) -> Option<UnixStream> {
        let mut stream = UnixStream::connect(&self.listener.path).await.unwrap();
        stream.write_all(hello.as_bytes()).await.ok()?;
        (stream.read_u8().await.ok()? == WELCOME).then_some(stream)
    }

    async fn events_of(&mut self, hello: Hello, messages: &[Message]) -> Vec<GpuEventKind> {
        self.greet(hello).await.unwrap().write_all(&encode(messages)).await.unwrap();
        self.events_until_lost().await
    }

    async fn events_until_lost(&mut self) -> Vec<GpuEventKind> {
        let mut kinds = Vec::new();
        while kinds.last() != Some(&GpuEventKind::ShimLost) {
            for event in self.events.recv().await.unwrap() {
                assert_eq!(event.pid, Pid(std::process::id()));
                kinds.push(event.kind);
            }
        }
        kinds
    }

    fn lost(&self, reason: &'static str) -> u64 {
        self.losses.counter(Stage::Gpu, reason).get()
    }

    async fn until_lost(&self, reason: &'static str) {
        let counted = async {
            while self.lost(reason) == 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(120), counted).await.expect(reason);
    }
}

fn encode(messages: &[Message]) -> Vec<u8> {
    messages.iter().map(|message| Record::from(*message)).collect::<Vec<_>>().as_bytes().to_vec()
}

fn graph(start: u64, end: u64) -> Message {
    Message::Ran { work: shim::Work::Graph { id: 4 }, correlation: 9, stream: 7, start, end }
}

fn graph_event(submitted: Option<u64>, ran: Option<(u64, u64)>) -> GpuEventKind {
    let at = Timestamp::from_nanos;
    let ran = ran.map(|(start, end)| Interval { start: at(start), end: at(end) });
    GpuEventKind::Activity(Activity {
        work: Work::Graph { id: 4 },
        order: 9,
        stream: 7,
        submitted: submitted.map(at),
        ran,
    })
}

async fn bind(path: &Path) -> anyhow::Result<ShimListener> {
    ShimListener::bind(path, |_| true, mpsc::channel(1).0, &Losses::default()).await
}

#[tokio::test]
async fn messages_become_events_on_the_hosts_clock_however_their_bytes_are_split() {
    let mut listening = Listening::start(true).await;
    let (host, offset) = (now().as_nanos() - 1000, 86_400_000_000_000);
    let own = host + offset;
    let messages = [
        TRACING,
        Message::Device(0x0011_2233_4455_6677_8899_aabb_ccdd_eeff_u128.to_be_bytes()),
        Message::Submitted { correlation: 9, at: own },
        graph(own + 10, own + 20),
        Message::Dropped(3),
        Message::Flushed(own + 30),
    ];
    let mut stream = listening.greet(Hello::new(offset.cast_signed())).await.unwrap();
    for piece in encode(&messages).chunks(7) {
        stream.write_all(piece).await.unwrap();
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    drop(stream);
    let expected = [
        CONNECTED,
        GpuEventKind::Device("GPU-00112233-4455-6677-8899-aabbccddeeff".into()),
        GpuEventKind::Dropped,
        graph_event(Some(host), Some((host + 10, host + 20))),
        GpuEventKind::Flushed(Timestamp::from_nanos(host + 30)),
        GpuEventKind::ShimLost,
    ];
    assert_eq!(listening.events_until_lost().await, expected);
    assert_eq!(listening.lost("shim_dropped"), 3);
}

#[tokio::test]
async fn impossible_times_are_left_out_and_counted() {
    let mut listening = Listening::start(true).await;
    let now = now().as_nanos();
    let messages = [TRACING, graph(0, 0), graph(now, now - 1), graph(now, u64::MAX), Message::Flushed(u64::MAX)];
    let untimed = graph_event(None, None);
    let expected = [CONNECTED, untimed.clone(), untimed.clone(), untimed, GpuEventKind::ShimLost];
    assert_eq!(listening.events_of(Hello::new(0), &messages).await, expected);
    assert_eq!((listening.lost("shim_untimed"), listening.lost("shim_implausible_time")), (1, 2));
}

#[tokio::test]
async fn a_shim_that_goes_passive_is_lost_though_it_stays_connected() {
    let mut listening = Listening::start(true).await;
    let mut stream = listening.greet(Hello::new(0)).await.unwrap();
    stream.write_all(&encode(&[TRACING, Message::Passive(Passive::TakenOver)])).await.unwrap();
    assert_eq!(listening.events_until_lost().await, [CONNECTED, GpuEventKind::ShimLost]);
    assert_eq!(listening.lost("shim_passive"), 1);
}

#[tokio::test]
async fn garbage_ends_that_connection_and_the_process_may_come_back() {
    for garbage in [vec![0xff; 40], encode(&[TRACING])] {
        let mut listening = Listening::start(true).await;
        let mut stream = listening.greet(Hello::new(0)).await.unwrap();
        stream.write_all(&[encode(&[TRACING]), garbage].concat()).await.unwrap();
        assert_eq!(listening.events_until_lost().await, [CONNECTED, GpuEventKind::ShimLost]);
        assert!(stream.read_u8().await.is_err());
        assert_eq!(listening.lost("shim_garbage"), 1);
        while listening.greet(Hello::new(0)).await.is_none() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

#[tokio::test]
async fn a_flood_is_slowed_down_and_loses_nothing_on_the_way() {
    let mut listening = Listening::start_within(Limits { records_per_second: 100, ..LIMITS }, true).await;
    let messages = [vec![TRACING], vec![graph(0, 0); 1000]].concat();
    assert_eq!(listening.events_of(Hello::new(0), &messages).await.len(), 1002);
    assert_ne!(listening.lost("shim_throttled"), 0);
}

#[tokio::test]
async fn a_peer_that_says_nothing_loses_its_place() {
    let listening = Listening::start_within(Limits { silence: Duration::from_millis(10), ..LIMITS }, true).await;
    let mut stream = UnixStream::connect(&listening.listener.path).await.unwrap();
    assert!(stream.read_u8().await.is_err());
    assert_eq!(listening.lost("shim_silent"), 1);
}

#[tokio::test]
async fn peers_past_the_limit_are_refused() {
    let listening = Listening::start_within(Limits { peers: 0, ..LIMITS }, true).await;
    assert!(listening.greet(Hello::new(0)).await.is_none());
    assert_eq!(listening.lost("shim_refused"), 1);
}

#[tokio::test]
async fn only_a_selected_shim_of_this_version_is_welcomed_and_only_once() {
    assert!(Listening::start(false).await.greet(Hello::new(0)).await.is_none());

    let listening = Listening::start(true).await;
    assert!(listening.greet(Hello { magic: *b"GET ", ..Hello::new(0) }).await.is_none());
    assert_eq!(listening.lost("shim_garbage"), 1);

    let listening = Listening::start(true).await;
    tokio::select! {
        _ = listening.greet(Hello { version: 2, ..Hello::new(0) }) => panic!("it should be left waiting"),
        () = listening.until_lost("shim_wrong_version") => {}
    }

    let listening = Listening::start(true).await;
    let _first = listening.greet(Hello::new(0)).await.unwrap();
    assert!(listening.greet(Hello::new(0)).await.is_none());
    assert_eq!(listening.lost("shim_refused"), 1);
}

#[tokio::test]
async fn servers_of_other_users_can_reach_the_socket() {
    let listening = Listening::start(true).await;
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
    assert_eq!((mode(&listening.listener.path), mode(listening.listener.path.parent().unwrap())), (0o666, 0o755));
}

#[tokio::test]
async fn a_stale_socket_is_replaced_but_a_live_one_or_a_file_is_not() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("shim.sock");
    drop(UnixListener::bind(&path).unwrap());
    let first = bind(&path).await.unwrap();

    let error = bind(&path).await.err().unwrap();
    assert!(format!("{error:#}").contains("another agent is listening"), "{error:#}");
    drop(first);
    assert!(!path.exists());

    fs::write(&path, "precious").unwrap();
    assert!(bind(&path).await.is_err());
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
}
