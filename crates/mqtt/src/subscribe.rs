//! SUBSCRIBE and UNSUBSCRIBE, with the differences between versions ironed out.

use std::num::{NonZeroU16, NonZeroU32};

use rmqtt_codec::{
    types::QoS,
    v3,
    v5::{self, SubscribeAckReason as Granted, SubscriptionOptions},
};

use crate::{
    access::check_depth,
    broker::{Subscription, filter},
    ending::Ending,
    protocol::Protocol,
};

impl Protocol {
    pub fn subscribe_v3(
        &mut self,
        packet_id: NonZeroU16,
        filters: &[(impl AsRef<str>, QoS)],
    ) -> Result<v3::Packet, Ending> {
        require_some(filters)?;
        let status = filters.iter().map(|&(ref text, qos)| {
            match self.subscribe(text.as_ref(), SubscriptionOptions { qos, ..Default::default() }, None) {
                Granted::GrantedQos0 | Granted::GrantedQos1 | Granted::GrantedQos2 => {
                    v3::SubscribeReturnCode::Success(qos)
                }
                _ => v3::SubscribeReturnCode::Failure,
            }
        });
        Ok(v3::Packet::SubscribeAck { packet_id, status: status.collect() })
    }

    pub fn subscribe_v5(&mut self, subscribe: &v5::Subscribe) -> Result<v5::Packet, Ending> {
        let v5::Subscribe { packet_id, id, ref topic_filters, .. } = *subscribe;
        require_some(topic_filters)?;
        if topic_filters.iter().any(|(text, options)| options.no_local && text.starts_with("$share/")) {
            return Err(Ending::Violation("No Local on a shared subscription"));
        }
        let status = topic_filters.iter().map(|(text, options)| self.subscribe(text, *options, id)).collect();
        Ok(v5::Packet::SubscribeAck(v5::SubscribeAck {
            packet_id,
            properties: Vec::new(),
            reason_string: None,
            status,
        }))
    }

    pub fn unsubscribe(&mut self, filters: &[impl AsRef<str>]) -> Result<Vec<v5::UnsubscribeAckReason>, Ending> {
        require_some(filters)?;
        let status = filters.iter().map(|text| match self.link.unsubscribe(text.as_ref()) {
            true => v5::UnsubscribeAckReason::Success,
            false => v5::UnsubscribeAckReason::NoSubscriptionExisted,
        });
        Ok(status.collect())
    }

    fn subscribe(&mut self, text: &str, options: SubscriptionOptions, id: Option<NonZeroU32>) -> Granted {
        let granted = if filter::parse(text).is_none_or(|filter| check_depth(filter.as_bytes()).is_err()) {
            Granted::TopicFilterInvalid
        } else if !self.access.may_subscribe(text) {
            Granted::NotAuthorized
        } else {
            self.link.subscribe(Subscription::new(text, options, id), options.retain_handling)
        };
        let reason = match granted {
            Granted::TopicFilterInvalid => "it is not a valid filter, or has too many levels",
            Granted::NotAuthorized => "[[mqtt.rules]] do not allow it",
            Granted::QuotaExceeded => "it is over [mqtt] max_subscriptions, or all clients' share of memory_limit",
            _ => return granted,
        };
        if !std::mem::replace(&mut self.has_been_refused, true) {
            let filter = &text[..text.floor_char_boundary(200)];
            tracing::warn!(client = self.link.client_id(), filter, "refusing a subscription: {reason}");
        }
        granted
    }
}

fn require_some<T>(filters: &[T]) -> Result<(), Ending> {
    if filters.is_empty() { Err(Ending::Violation("SUBSCRIBE or UNSUBSCRIBE with no filter")) } else { Ok(()) }
}
