//! Who gets in, what they may do, and what an alarm stops.

use ropeway_core::{flow::FlowState, status::AlarmKind};
use ropeway_mqtt::{ListenerOptions, Policy, Rule, RuleFilter, UserList, Users};

use crate::{support::*, wire::*};

/// Users `a` and `b`, each confined to `lift/{user}`, and their tokens.
async fn guarded() -> (Broker, [String; 2]) {
    let mut list = UserList::default();
    let tokens = ["a", "b"].map(|user| list.set_token(user).unwrap());
    let own = vec![RuleFilter::parse("lift/{user}/#").unwrap()];
    let rules = vec![Rule { publish: own.clone(), subscribe: own, ..Rule::default() }];
    let policy = Policy { users: Some(Users::new(list)), refuse_anonymous: true, rules };
    (Broker::with(ListenerOptions { policy, ..Default::default() }, 32 * MIB, |_| {}).await, tokens)
}

/// The client, and the code in its CONNACK.
async fn login(broker: &Broker, connect: Connect<'_>, login: &[&str]) -> (Client, u8) {
    let mut anonymous = connect.packet();
    let body = anonymous.split_off(if anonymous[1] < 0x80 { 2 } else { 3 });
    let flags = body[7] | [0, 0x80, 0xC0][login.len()];
    let login: Vec<u8> = login.iter().flat_map(|text| string(text)).collect();
    let mut client = Client::open(broker).await;
    client.send(packet(0x10, &[&body[..7], &[flags], &body[8..], &login])).await;
    let connack = client.next().await.unwrap();
    client.session_present = connack[2] == 1;
    (client, connack[3])
}

#[tokio::test]
async fn a_refused_connect_gets_its_reason_and_leaves_no_will() {
    let (broker, [a, b]) = guarded().await;
    let (with_will, long_id) = (Connect { will: Some(("lift/b", &[])), ..V5 }, "x".repeat(1025));
    for (connect, credentials, code) in [
        (V4, &[][..], 5),
        (with_will, &[], 0x87),
        (V4, &["a"], 4),
        (with_will, &["b", &a], 0x86),
        (V5, &["c", &a], 0x86),
        (with_will, &["a", &a], 0x87),
        (Connect { id: &long_id, ..V5 }, &["b", &b], 0x85),
    ] {
        let (mut client, answer) = login(&broker, connect, credentials).await;
        assert_eq!((answer, client.next().await), (code, None), "{credentials:?}");
    }
    broker.wait_for_connections(0).await;
    assert_eq!(broker.log.count(), 0);
}

#[tokio::test]
async fn a_forbidden_message_is_never_acknowledged_as_accepted() {
    let (broker, [_, b]) = guarded().await;
    let (mut new, _) = login(&broker, V5, &["b", &b]).await;
    let alias = [0x23, 0, 1];
    new.send([publish_v5("lift/a", &alias, "0"), publish_v5("", &alias, "1"), publish_v5("lift/b", &[], "2")].concat())
        .await;
    for reply in [&[PUBACK, 3, 0, 1, 0x87][..], &[PUBACK, 3, 0, 1, 0x87], &ack(PUBACK, 1)] {
        new.expect(reply).await;
    }
    new.send(packet(0x82, &[&[0, 2, 0], &string("lift/+"), &[1]])).await;
    new.expect([0x90, 4, 0, 2, 0, 0x87]).await;
    let (mut old, _) = login(&broker, V4, &["b", &b]).await;
    old.send(publish(1, 1, "3")).await;
    assert_eq!(old.next().await, None);
    assert_eq!(broker.log.payloads(), ["2"]);
}

#[tokio::test]
async fn one_user_cannot_take_over_resume_or_wipe_the_session_of_another() {
    let (broker, [a, b]) = guarded().await;
    let lasting = Connect { id: "same", clean: false, ..V4 };
    let (mut owner, _) = login(&broker, lasting, &["a", &a]).await;
    let (other, code) = login(&broker, lasting, &["b", &b]).await;
    assert_eq!((code, other.session_present), (0, false));
    owner.ping().await;
    owner.finish().await;
    login(&broker, Connect { clean: true, ..lasting }, &["b", &b]).await;
    assert!(login(&broker, lasting, &["a", &a]).await.0.session_present);
}

#[tokio::test]
async fn too_many_connections_and_too_deep_a_topic_are_refused_with_their_reason() {
    let broker = Broker::with(ListenerOptions { max_connections: 1, ..Default::default() }, MIB, |_| {}).await;
    let mut first = V5.to(&broker).await;
    assert_eq!((login(&broker, V5, &[]).await.1, login(&broker, V4, &[]).await.1), (0x97, 3));
    first.send([publish_v5(&"/".repeat(127), &[], "0"), publish_v5(&"/".repeat(128), &[], "1")].concat()).await;
    first.expect(ack(PUBACK, 1)).await;
    assert_eq!(first.ending().await, Some(0x90));
    broker.wait_for_connections(0).await;
    V5.to(&broker).await;
}

#[tokio::test]
async fn alarms_stop_only_publishers_until_the_last_clears_and_time_none_out() {
    let broker = Broker::start().await;
    let state = |client| broker.monitor.connection(client).unwrap().state;
    let mut publisher = Connect { id: "publisher", keep_alive: 1, ..V4 }.to(&broker).await;
    for kind in [AlarmKind::Memory, AlarmKind::Disk] {
        broker.monitor.block(kind, "test", String::new());
    }
    publisher.send(publish(1, 1, "0")).await;
    wait_until(|| state("publisher") == FlowState::Blocked).await;
    let mut other = Connect { id: "other", ..V4 }.to(&broker).await;
    other.send(packet(0x82, &[&[0, 1], &string("lift/#"), &[1]])).await;
    assert_eq!(other.next().await.unwrap()[0], 0x90);
    other.ping().await;
    assert_eq!(state("other"), FlowState::Blocking);

    broker.monitor.clear(AlarmKind::Memory, "test");
    // A share of 0.2 takes over two seconds of waiting, which is beyond its keep-alive.
    wait_until(|| broker.monitor.connection("publisher").unwrap().waiting > 0.2).await;
    assert_eq!((state("publisher"), broker.log.count()), (FlowState::Blocked, 0));
    broker.monitor.clear(AlarmKind::Disk, "test");
    publisher.expect(ack(PUBACK, 1)).await;
}

#[tokio::test]
async fn a_flood_is_stopped_while_the_queue_is_short_and_a_quiet_client_is_not() {
    let options = ListenerOptions { queue_bytes: MIB / 4, ..Default::default() };
    let broker = Broker::with(options, 32 * MIB, |_| {}).await;
    broker.log.hold();
    let mut flood = Connect { id: "flood", ..V4 }.to(&broker).await;
    tokio::spawn(async move {
        flood.send(publish(0, 0, [b'x'; 1000]).repeat(3000)).await;
        flood.next().await
    });
    wait_until(|| broker.monitor.connection("flood").is_some_and(|flood| flood.state == FlowState::Flow)).await;
    let (mut quiet, before) = (Connect { id: "quiet", ..V4 }.to(&broker).await, broker.log.count());
    quiet.send(publish(1, 1, "quiet")).await;
    broker.log.wait_for(before + 1).await;
    assert_eq!(broker.log.payloads()[before..], ["quiet"]);
    assert!(broker.log.bytes() < MIB);
    assert_eq!(broker.monitor.connection("quiet").unwrap().state, FlowState::Running);
}
