//! The librdkafka calls that the `rdkafka` crate does not wrap, and all of this crate's `unsafe`:
//!
//! - topic ids, offsets of many partitions at once, and the members of a group under either protocol;
//! - a whole queue of fetched records under one lock. The crate's `poll` allocates and reads the clock for each record,
//!   does not say which topic an error or an end belongs to, and panics on a header name that is not UTF-8;
//! - a flush that returns when the last record is confirmed, not at the next multiple of 100 ms.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_void},
    ptr, slice,
    time::Duration,
};

use rdkafka::{
    ClientContext, TopicPartitionList,
    bindings::{self as c, rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR},
    client::Client,
    error::RDKafkaErrorCode,
};

use crate::{Error, Result};

/// What Kafka said about one partition. One that it gave an error or no offset for is left out.
pub struct Position {
    pub topic: String,
    pub partition: i32,
    pub offset: u64,
}

pub struct Description {
    pub name: String,
    /// The topic's id and its number of partitions.
    pub found: std::result::Result<(String, usize), RDKafkaErrorCode>,
}

/// A fetched record, or an error or the end of a partition.
pub struct Fetched<'a>(&'a c::rd_kafka_message_t);

/// A pointer that is ours to destroy.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: each `Owned` is made from a fresh pointer and that type's destructor.
            unsafe { (self.1)(self.0) }
        }
    }
}

type Event = Owned<c::rd_kafka_event_t>;

/// Asks for the offsets that `lists` specify, in one request to each leader for each list.
pub fn list_offsets<C: ClientContext>(
    client: &Client<C>,
    lists: &[TopicPartitionList],
    committed_only: bool,
    timeout: Duration,
) -> Result<Vec<Position>> {
    // SAFETY: librdkafka copies its arguments, and the results are copied out while their event lives.
    unsafe {
        let events = ask(client, lists, timeout, |list, options, queue| {
            if committed_only {
                let level = c::rd_kafka_IsolationLevel_t::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED;
                drop(Owned(c::rd_kafka_AdminOptions_set_isolation_level(options, level), c::rd_kafka_error_destroy));
            }
            c::rd_kafka_ListOffsets(client.native_ptr(), list.ptr(), options, queue);
        });
        // One list's leaders may all be down while the others answer.
        if let Some(Err(error)) = events.iter().find(|event| event.is_ok()).or(events.first()) {
            return Err(error.clone());
        }
        let infos = events.iter().flatten().flat_map(|event| {
            array(|count| c::rd_kafka_ListOffsets_result_infos(c::rd_kafka_event_ListOffsets_result(event.0), count))
        });
        Ok(infos.filter_map(|&info| position(&*c::rd_kafka_ListOffsetsResultInfo_topic_partition(info))).collect())
    }
}

pub fn group_members<C: ClientContext>(client: &Client<C>, group: &str, timeout: Duration) -> Result<usize> {
    let group = c_string(group)?;
    // SAFETY: as in `list_offsets`.
    unsafe {
        let mut events = ask(client, &[group], timeout, |group, options, queue| {
            c::rd_kafka_DescribeConsumerGroups(client.native_ptr(), &mut group.as_ptr(), 1, options, queue);
        });
        let event = events.remove(0)?;
        let result = c::rd_kafka_event_DescribeConsumerGroups_result(event.0);
        let groups = array(|count| c::rd_kafka_DescribeConsumerGroups_result_groups(result, count));
        groups.iter().try_fold(0, |members, &group| {
            check(c::rd_kafka_ConsumerGroupDescription_error(group))?;
            Ok(members + c::rd_kafka_ConsumerGroupDescription_member_count(group))
        })
    }
}

/// Each list of `names` is one request, and no name may repeat in it.
pub fn describe_topics<C: ClientContext>(
    client: &Client<C>,
    names: &[&[&str]],
    timeout: Duration,
) -> Result<Vec<Description>> {
    let names = names.iter().map(|names| names.iter().map(|name| c_string(name)).collect());
    let names: Vec<Vec<CString>> = names.collect::<Result<_>>()?;
    let mut descriptions = Vec::new();
    // SAFETY: as in `list_offsets`.
    unsafe {
        let events = ask(client, &names, timeout, |names, options, queue| {
            let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
            let topics = c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let topics = Owned(topics, c::rd_kafka_TopicCollection_destroy);
            c::rd_kafka_DescribeTopics(client.native_ptr(), topics.0, options, queue);
        });
        for event in events {
            let event = event?;
            let result = c::rd_kafka_event_DescribeTopics_result(event.0);
            for &topic in array(|count| c::rd_kafka_DescribeTopics_result_topics(result, count)) {
                let error = c::rd_kafka_TopicDescription_error(topic);
                let found = if check(error).is_ok() {
                    let id = text(c::rd_kafka_Uuid_base64str(c::rd_kafka_TopicDescription_topic_id(topic)));
                    let partitions = array(|count| c::rd_kafka_TopicDescription_partitions(topic, count));
                    // As Kafka's own tools spell it.
                    Ok((id.replace('+', "-").replace('/', "_"), partitions.len()))
                } else {
                    Err(c::rd_kafka_error_code(error).into())
                };
                descriptions.push(Description { name: text(c::rd_kafka_TopicDescription_name(topic)), found });
            }
        }
    }
    Ok(descriptions)
}

/// Waits up to `timeout` for a consumer's queue, or that of one `partition`, to hold something, and passes it all on.
pub fn consume<C: ClientContext, F: FnMut(Fetched<'_>)>(
    consumer: &Client<C>,
    partition: Option<(&str, i32)>,
    timeout: Duration,
    mut take: F,
) {
    unsafe extern "C" fn each<F: FnMut(Fetched<'_>)>(message: *mut c::rd_kafka_message_t, take: *mut c_void) {
        // SAFETY: `take` is the closure below, and the message lives until this returns.
        let (message, take) = unsafe { (&*message, &mut *take.cast::<F>()) };
        if !message.rkt.is_null() {
            take(Fetched(message));
        }
    }
    // SAFETY: the callback runs on this thread, before the call returns.
    unsafe {
        let queue = match partition.map(|(topic, number)| (c_string(topic), number)) {
            None => c::rd_kafka_queue_get_consumer(consumer.native_ptr()),
            Some((Ok(topic), number)) => c::rd_kafka_queue_get_partition(consumer.native_ptr(), topic.as_ptr(), number),
            Some((Err(_), _)) => ptr::null_mut(),
        };
        let queue = Owned(queue, c::rd_kafka_queue_destroy);
        if !queue.0.is_null() {
            c::rd_kafka_consume_callback_queue(queue.0, millis(timeout), Some(each::<F>), (&raw mut take).cast());
        }
    }
}

/// Sends what a producer holds without lingering, and says whether every record had its answer within `timeout`.
pub fn flush<C: ClientContext>(producer: &Client<C>, timeout: Duration) -> bool {
    // SAFETY: the client is alive.
    unsafe { c::rd_kafka_flush(producer.native_ptr(), millis(timeout)) == NO_ERROR }
}

// SAFETY, for every method: `consume` gives out only live messages with a topic, and what they point to lives as long.
impl<'a> Fetched<'a> {
    pub fn topic(&self) -> &'a [u8] {
        unsafe { CStr::from_ptr(c::rd_kafka_topic_name(self.0.rkt)).to_bytes() }
    }

    pub fn partition(&self) -> i32 {
        self.0.partition
    }

    /// At the end of a partition, the offset after its last committed record or marker.
    pub fn offset(&self) -> u64 {
        self.0.offset.max(0) as u64
    }

    pub fn leader_epoch(&self) -> u32 {
        unsafe { c::rd_kafka_message_leader_epoch(self.0) }.max(0) as u32
    }

    pub fn error(&self) -> Option<RDKafkaErrorCode> {
        (self.0.err != NO_ERROR).then(|| self.0.err.into())
    }

    pub fn key(&self) -> Option<&'a [u8]> {
        unsafe { bytes(self.0.key, self.0.key_len) }
    }

    /// For an error, its description.
    pub fn value(&self) -> Option<&'a [u8]> {
        unsafe { bytes(self.0.payload, self.0.len) }
    }

    /// In milliseconds.
    pub fn timestamp(&self) -> Option<i64> {
        Some(unsafe { c::rd_kafka_message_timestamp(self.0, ptr::null_mut()) }).filter(|&millis| millis >= 0)
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> + use<'a> {
        let mut headers = ptr::null_mut();
        let present = unsafe { c::rd_kafka_message_headers(self.0, &mut headers) } == NO_ERROR;
        let count = if present { unsafe { c::rd_kafka_header_cnt(headers) } } else { 0 };
        (0..count).map(move |index| unsafe {
            let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
            c::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut length);
            (CStr::from_ptr(name).to_bytes(), bytes(value, length))
        })
    }
}

/// Sends all of `requests` at once, and returns an answer for each, in any order.
unsafe fn ask<C: ClientContext, R>(
    client: &Client<C>,
    requests: &[R],
    timeout: Duration,
    mut send: impl FnMut(&R, *mut c::rd_kafka_AdminOptions_t, *mut c::rd_kafka_queue_t),
) -> Vec<Result<Event>> {
    unsafe {
        let queue = Owned(c::rd_kafka_queue_new(client.native_ptr()), c::rd_kafka_queue_destroy);
        let options = c::rd_kafka_AdminOptions_new(client.native_ptr(), c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        let options = Owned(options, c::rd_kafka_AdminOptions_destroy);
        c::rd_kafka_AdminOptions_set_request_timeout(options.0, millis(timeout), ptr::null_mut(), 0);
        requests.iter().for_each(|request| send(request, options.0, queue.0));
        let answer = |_| {
            // librdkafka answers a request that times out, so this wait ends sooner.
            let event = Owned(c::rd_kafka_queue_poll(queue.0, millis(timeout * 2)), c::rd_kafka_event_destroy);
            if event.0.is_null() {
                Err(Error("no answer".into()))
            } else if c::rd_kafka_event_error(event.0) != NO_ERROR {
                Err(Error(text(c::rd_kafka_event_error_string(event.0))))
            } else {
                Ok(event)
            }
        };
        requests.iter().map(answer).collect()
    }
}

unsafe fn position(partition: &c::rd_kafka_topic_partition_t) -> Option<Position> {
    let offset = u64::try_from(partition.offset).ok().filter(|_| partition.err == NO_ERROR)?;
    Some(Position { topic: unsafe { text(partition.topic) }, partition: partition.partition, offset })
}

unsafe fn check(error: *const c::rd_kafka_error_t) -> Result<()> {
    if error.is_null() || unsafe { c::rd_kafka_error_code(error) } == NO_ERROR {
        return Ok(());
    }
    Err(Error(unsafe { text(c::rd_kafka_error_string(error)) }))
}

unsafe fn array<'a, T>(get: impl FnOnce(*mut usize) -> *mut T) -> &'a [T] {
    let mut count = 0;
    let first = get(&mut count);
    unsafe { items(first, count) }
}

unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}

unsafe fn bytes<'a>(first: *const c_void, length: usize) -> Option<&'a [u8]> {
    (!first.is_null()).then(|| unsafe { items(first.cast(), length) })
}

unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error(format!("{text:?} holds a NUL")))
}

fn millis(duration: Duration) -> i32 {
    duration.as_millis().try_into().unwrap_or(i32::MAX)
}
