//! One connection from CONNECT to close, over any byte stream.

use std::{
    future::poll_fn,
    mem,
    net::SocketAddr,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use ropeway_core::{Credits, Time, flow::ConnectionMeter, log::Intake, status::Monitor};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::oneshot,
    time::{Instant, Sleep, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    access::Policy,
    broker::{Broker, Link},
    budget::Budgets,
    claim::{Claims, Takeover},
    ending::Ending,
    frame::{self, Frame, SizeLimit},
    handshake::{self, Connect, Will},
    inbox::{self, Inbox},
    listener::Open,
    outbox::{self, Outbox},
    protocol::{Batch, Protocol},
};

/// The wait for CONNECT, and then for an earlier connection with the same client id.
pub(crate) const CONNECT_TIME: Duration = Duration::from_secs(10);

/// A connection that is taken over is first read dry, since what it sent came before its successor's messages. It has
/// this long to show more, and no more bytes than a kernel could have been holding.
const TAKEOVER_TIME: Duration = Duration::from_millis(50);
const TAKEOVER_BYTES: usize = 16 * 1024 * 1024;

/// How long the last replies may take to leave.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Closing over unread input resets the connection, which can destroy those replies on their way.
const LINGER_TIME: Duration = Duration::from_millis(250);
/// A client beyond its Receive Maximum has that many acknowledgements to read, and answer, before the reason.
const LONG_LINGER_TIME: Duration = Duration::from_secs(10);

/// What a will that waits out its delay costs beside its message: mostly its task.
const WILL_OVERHEAD_BYTES: usize = 4096;

/// What all connections of a listener share.
pub(crate) struct Shared {
    pub intake: Arc<dyn Intake>,
    pub budgets: Budgets,
    pub limit: SizeLimit,
    pub claims: Claims,
    pub broker: Arc<Broker>,
    pub delayed_wills: Credits,
    pub policy: Policy,
    pub monitor: Arc<Monitor>,
}

/// `open` is dropped with the stream; the call may go on for a delayed will.
pub(crate) async fn serve<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    mut open: Open,
    peer: SocketAddr,
    shared: &Shared,
    shutdown: &CancellationToken,
) {
    let mut connection = Connection { stream, shared, inbox: Inbox::new(), outbox: Outbox::default() };
    let mut connect = match shutdown.run_until_cancelled(connection.read_connect()).await {
        Some(Ok(connect)) => connect,
        Some(Err(ending)) => return connection.close(peer, "", &ending).await,
        None => return,
    };
    let access = match Box::pin(open.admit(&shared.policy, &mut connect)).await {
        Ok(access) => access,
        Err(ending) => {
            handshake::refuse(connect.version, &ending, &mut connection.outbox.unsent);
            let client = &connect.client_id[..connect.client_id.floor_char_boundary(200)];
            return connection.close(peer, client, &ending).await;
        }
    };
    let mut claim = shared.claims.claim(&access.session_key(&connect.client_id), connect.clean_start);
    let Ok(turn) = timeout(CONNECT_TIME, claim.turn()).await else {
        handshake::refuse(connect.version, &Ending::Busy, &mut connection.outbox.unsent);
        return connection.close(peer, &connect.client_id, &Ending::Busy).await;
    };
    let (link, resumed) = Link::open(&shared.broker, &connect, &access);
    connect.accept(resumed.is_some(), shared.broker.is_durable(), shared.limit, &mut connection.outbox.unsent);
    let mut protocol = Protocol {
        link,
        version: connect.version,
        limit: shared.limit,
        access,
        has_been_refused: false,
        aliases: Default::default(),
        unreleased: resumed.unwrap_or_default(),
        session_expiry: connect.session_expiry,
        will: connect.will.take(),
    };

    let meter = shared.monitor.meters.add_connection(&connect.client_id);
    let (ending, takeover) =
        connection.converse(&mut protocol, meter, connect.patience, &mut claim.takeover, shutdown).await;
    connection.finish(&mut protocol).await;
    protocol.farewell(&ending, &mut connection.outbox.unsent);

    let Protocol { link, unreleased, session_expiry, will, .. } = protocol;
    link.close(session_expiry, unreleased);
    let close = async {
        connection.close(peer, &connect.client_id, &ending).await;
        drop(open);
    };
    // The session is held until the will is settled, so that the will precedes whatever the client sends next.
    let leave = async {
        if let Some(will) = will {
            let successor = async { if takeover.is_some() { takeover } else { (&mut claim.takeover).await.ok() } };
            let delay = will.delay.min(session_expiry);
            publish_when_due(will, delay, successor, shared, shutdown).await;
        }
        drop(turn);
        drop(claim);
    };
    // Boxed, so that open connections do not carry the room for it.
    Box::pin(async { tokio::join!(close, leave) }).await;
}

async fn publish_when_due(
    mut will: Will,
    delay: Duration,
    successor: impl Future<Output = Option<Takeover>>,
    shared: &Shared,
    shutdown: &CancellationToken,
) {
    if !delay.is_zero()
        && let Some(_room) = shared.delayed_wills.try_acquire(will.bytes() + WILL_OVERHEAD_BYTES)
        && let Some(Ok(Some(Takeover { clean_start: false }))) =
            shutdown.run_until_cancelled(timeout(delay, successor)).await
    {
        return;
    }
    will.fit(|record| shared.broker.check_retained(record, &mut 0).is_ok());
    drop(outbox::append(will.records(Time::now()), &shared.budgets.ungated, &*shared.intake).await);
}

struct Connection<'a, S> {
    stream: S,
    shared: &'a Shared,
    inbox: Inbox,
    outbox: Outbox,
}

/// Why a connection is not making progress.
enum Idle {
    /// We are holding it back, so its silence is not its fault.
    Paused,
    /// It has sent nothing more, or is not reading its replies.
    Silent,
    /// It has more, and others go first.
    Yielding,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<'_, S> {
    async fn read_connect(&mut self) -> Result<Connect, Ending> {
        let Self { stream, shared, inbox, outbox } = self;
        let check = |frame: Frame| match frame.first_byte {
            frame::CONNECT => shared.limit.check(frame),
            _ => Err(Ending::Violation("the first packet is not CONNECT; is the client using TLS or WebSocket?")),
        };
        let read = poll_fn(|context| {
            inbox.poll_packets(context, stream, &shared.budgets, check, |input| {
                let packet = Frame::peek(input)?.and_then(|frame| input.split_off(..frame.bytes));
                Connect::parse(packet.unwrap_or_default(), &mut outbox.unsent)
            })
        });
        let connect = timeout(CONNECT_TIME, read).await.unwrap_or(Err(Ending::NoConnect(CONNECT_TIME)));
        inbox.settle();
        connect
    }

    /// Reads and acknowledges until there is a reason to stop.
    async fn converse(
        &mut self,
        protocol: &mut Protocol,
        mut meter: ConnectionMeter,
        patience: Option<Duration>,
        successor: &mut oneshot::Receiver<Takeover>,
        shutdown: &CancellationToken,
    ) -> (Ending, Option<Takeover>) {
        let mut shutdown = pin!(shutdown.cancelled());
        let mut timer = pin!(sleep(Duration::ZERO));
        let mut takeover = None;
        let mut last_call = None;
        let mut bytes_since_takeover = 0;
        let mut was_paused = true;
        let ending = poll_fn(|context| {
            if shutdown.as_mut().poll(context).is_ready() {
                return Poll::Ready(Ending::ShuttingDown);
            }
            if last_call.is_none()
                && let Poll::Ready(received) = Pin::new(&mut *successor).poll(context)
            {
                (takeover, last_call) = (received.ok(), Some(Instant::now() + TAKEOVER_TIME));
            }
            let mut bytes = 0;
            let idle = match self.advance(context, protocol, &mut bytes) {
                Ok(idle) => idle,
                Err(ending) => return Poll::Ready(ending),
            };
            if let Err(ending) = self.deliver(context, protocol) {
                return Poll::Ready(ending);
            }
            if last_call.is_some() {
                bytes_since_takeover += bytes;
                if bytes_since_takeover > TAKEOVER_BYTES {
                    return Poll::Ready(Ending::TakenOver);
                }
            }
            meter.set_waiting(matches!(idle, Idle::Paused));
            if mem::replace(&mut was_paused, matches!(idle, Idle::Paused)) {
                self.inbox.heard = Instant::now();
            }
            match idle {
                Idle::Paused => Poll::Pending,
                Idle::Silent => self.poll_deadlines(context, timer.as_mut(), patience, last_call),
                Idle::Yielding => {
                    context.waker().wake_by_ref();
                    Poll::Pending
                }
            }
        })
        .await;
        (ending, takeover)
    }

    /// Moves whatever can move, and adds the input that it takes to `bytes`.
    fn advance(
        &mut self,
        context: &mut Context<'_>,
        protocol: &mut Protocol,
        bytes: &mut usize,
    ) -> Result<Idle, Ending> {
        let Self { stream, shared, inbox, outbox } = self;
        let Shared { intake, budgets, limit, .. } = shared;
        loop {
            let is_submitted = outbox.poll_submitted(context, &**intake).is_ready();
            _ = outbox.poll_receipts(context, &mut protocol.unreleased);
            if protocol.link.poll_saved(context).is_ready() {
                _ = outbox.poll_write(context, stream);
            }
            if let Some(error) = outbox.failure() {
                return Err(Ending::Log(error.clone()));
            }
            if !is_submitted {
                return Ok(Idle::Paused);
            }
            inbox.settle();
            if budgets.has_had_its_share(outbox.flight_bytes()) {
                return Ok(Idle::Paused);
            }
            if outbox.is_clogged() {
                return Ok(Idle::Silent);
            }
            if *bytes >= budgets.read_bytes {
                return Ok(Idle::Yielding);
            }
            let mut batch = Batch { earlier_unanswered: outbox.unanswered, ..Batch::default() };
            let take = |input: &mut &[u8]| {
                let before = input.len();
                let outcome = protocol.receive(input, Time::now(), &mut batch, &mut outbox.unsent);
                *bytes += before - input.len();
                outcome
            };
            let Poll::Ready(outcome) = inbox.poll_packets(context, stream, budgets, |frame| limit.check(frame), take)
            else {
                return Ok(if inbox.is_waiting_for_room() { Idle::Paused } else { Idle::Silent });
            };
            outbox.submit(batch, &budgets.appends, &**intake);
            outcome?;
        }
    }

    /// Gives a subscriber one turn, whether or not its own messages are held back.
    fn deliver(&mut self, context: &mut Context<'_>, protocol: &mut Protocol) -> Result<(), Ending> {
        let Protocol { link, access, .. } = protocol;
        if link.deliver(context, &mut self.outbox, &|topic| access.may_receive(topic))? {
            if link.poll_saved(context).is_ready() {
                _ = self.outbox.poll_write(context, &mut self.stream);
            }
            context.waker().wake_by_ref();
        }
        Ok(())
    }

    /// The timer is left to fire early rather than moved at every read.
    fn poll_deadlines(
        &mut self,
        context: &mut Context<'_>,
        mut timer: Pin<&mut Sleep>,
        patience: Option<Duration>,
        last_call: Option<Instant>,
    ) -> Poll<Ending> {
        let silence_due = patience.map(|patience| self.inbox.heard + patience);
        loop {
            let Some(due) = [silence_due, self.inbox.progress_due(), last_call].into_iter().flatten().min() else {
                return Poll::Pending;
            };
            if due < timer.deadline() {
                timer.as_mut().reset(due);
            }
            ready!(timer.as_mut().poll(context));
            let now = Instant::now();
            if now < due {
                timer.as_mut().reset(due);
            } else if Some(due) == last_call {
                return Poll::Ready(Ending::TakenOver);
            } else if Some(due) == silence_due {
                return Poll::Ready(Ending::KeepAlive(patience.unwrap_or_default()));
            } else if let Err(ending) = self.inbox.check_progress(now, &self.shared.budgets) {
                return Poll::Ready(ending);
            }
        }
    }

    /// Sees every message taken so far into the log, whether or not the client is there to be told.
    async fn finish(&mut self, protocol: &mut Protocol) {
        self.inbox.abandon();
        poll_fn(|context| protocol.link.poll_saved(context)).await;
        poll_fn(|context| {
            let submitted = self.outbox.poll_submitted(context, &*self.shared.intake);
            let answered = self.outbox.poll_receipts(context, &mut protocol.unreleased);
            _ = self.outbox.poll_write(context, &mut self.stream);
            ready!(submitted);
            self.inbox.settle();
            answered
        })
        .await;
    }

    async fn close(self, peer: SocketAddr, client: &str, ending: &Ending) {
        if ending.is_fault() {
            tracing::warn!(%peer, client, "closing an MQTT connection: {ending}");
        } else {
            tracing::debug!(%peer, client, "an MQTT connection ended: {ending}");
        }
        let Self { mut stream, inbox, mut outbox, .. } = self;
        drop(inbox);
        let flush = async {
            poll_fn(|context| outbox.poll_write(context, &mut stream)).await;
            stream.shutdown().await
        };
        if let Ok(Ok(())) = timeout(FLUSH_TIME, flush).await {
            let linger = if matches!(ending, Ending::ReceiveMaximum(_)) { LONG_LINGER_TIME } else { LINGER_TIME };
            _ = timeout(linger, poll_fn(|context| inbox::poll_discard(context, &mut stream))).await;
        }
    }
}
