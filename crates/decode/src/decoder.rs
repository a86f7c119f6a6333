//! One worker's decoder: routes each message, and turns what fails into a rejection.

use std::{ops::Range, sync::Arc};

use ropeway_core::{Attribute, Decoded, Decoder, Protocol, Record, RecordKind, Rejection};

use crate::{
    Streams,
    builder::{Builder, Workspace},
    field::quoted,
    json,
    stream::Stream,
    streams::Route,
};

/// Past this, a decoder drops its caches and buffers, so that neither odd keys nor one huge message pin memory.
const MAX_RETAINED_BYTES: usize = 16 << 20;

/// The most that a batch reserves on the evidence of one message.
const MAX_RESERVED_BYTES: usize = 1 << 20;

pub(crate) struct StreamDecoder {
    streams: Arc<Streams>,
    scratch: Scratch,
    topic: String,
    captures: Vec<Range<usize>>,
}

#[derive(Default)]
pub(crate) struct Scratch {
    workspace: Workspace,
    json: json::Scratch,
}

impl StreamDecoder {
    pub fn new(streams: Arc<Streams>) -> Self {
        Self { streams, scratch: Scratch::default(), topic: String::new(), captures: Vec::new() }
    }

    fn decode_message(&mut self, record: &Record<'_>, out: &mut Decoded) {
        let Self { streams, scratch, topic, captures } = self;
        let topic = topic_path(record, topic);
        let named = record.attributes.into_iter().find_map(|attribute| match attribute {
            Attribute::Stream(name) => Some(name),
            _ => None,
        });
        let stream = match named {
            Some(name) => streams
                .get(name)
                .inspect(|stream| capture_if_matching(stream, topic, captures))
                .ok_or_else(|| format!("there is no stream named {}", quoted(name))),
            None => match streams.route(topic, captures) {
                Route::Stream(stream) => Ok(stream),
                Route::Ignored => return,
                Route::Unmatched => {
                    Err(format!("no stream matches the topic {}; add a stream, or list it in `ignore`", quoted(topic)))
                }
            },
        };
        match stream {
            Ok(stream) => scratch.decode(stream, record, topic, captures, out),
            Err(reason) => {
                out.rejections.push(Rejection {
                    message: out.messages as u32,
                    stream: None,
                    reason,
                    parts: Vec::new(),
                });
            }
        }
    }
}

impl Decoder for StreamDecoder {
    fn decode(&mut self, messages: &[Record<'_>], max_bytes: usize) -> Decoded {
        let mut out = Decoded::default();
        self.scratch.workspace.start_batch();
        let mut rejection_bytes = 0;
        for record in messages {
            let rejections = out.rejections.len();
            if record.kind == RecordKind::Message {
                self.decode_message(record, &mut out);
            }
            out.messages += 1;
            if let Some(Rejection { reason, parts, .. }) = out.rejections.get(rejections) {
                rejection_bytes += size_of::<Rejection>() + reason.len() + size_of_val(&parts[..]);
            }
            if out.readings.size_bytes() + rejection_bytes > max_bytes {
                break;
            }
            if out.messages == 1 {
                reserve_like_first(&mut out, messages, max_bytes.min(MAX_RESERVED_BYTES));
            }
        }
        out
    }
}

impl Scratch {
    /// Decodes the message numbered `out.messages`.
    pub fn decode(
        &mut self,
        stream: &Stream,
        record: &Record<'_>,
        topic: &str,
        captures: &[Range<usize>],
        out: &mut Decoded,
    ) {
        let mut builder = Builder::new(stream, record, topic, captures, &mut self.workspace, out);
        let result = json::decode(record.payload, &mut builder, &mut self.json);
        builder.close(result);
        if self.workspace.size_bytes() + self.json.size_bytes() > MAX_RETAINED_BYTES {
            self.workspace.release();
            self.json = json::Scratch::default();
        }
    }
}

/// A message that was sent to a stream by name need not match its filter, and then has no captures.
pub(crate) fn capture_if_matching(stream: &Stream, topic: &str, captures: &mut Vec<Range<usize>>) {
    if !stream.filter.capture(topic, captures) {
        captures.clear();
    }
}

/// [`Record::topic_path`] without its allocation.
#[inline]
fn topic_path<'a>(record: &Record<'a>, path: &'a mut String) -> &'a str {
    match (str::from_utf8(record.topic), record.protocol) {
        (Ok(topic), Protocol::Mqtt | Protocol::Http) => return topic,
        (Ok(topic), Protocol::Kafka | Protocol::Amqp) => {
            path.clear();
            path.extend(topic.chars().map(|character| if character == '.' { '/' } else { character }));
        }
        (Err(_), _) => *path = record.topic_path().into_owned(),
    }
    path
}

/// Saves the batch from growing by doubling where the other messages are as dense as the first.
fn reserve_like_first(out: &mut Decoded, messages: &[Record<'_>], max_bytes: usize) {
    let payload_bytes: usize = messages[1..].iter().map(|record| record.payload.len()).sum();
    let by_size = payload_bytes / messages[0].payload.len().max(1);
    let alike = (by_size + by_size / 8).min(messages.len() - 1).min(max_bytes / out.readings.size_bytes().max(1));
    out.readings.reserve(out.readings.len() * alike, out.readings.value_count() * alike);
}
