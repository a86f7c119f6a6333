//! The Kafka log and the Kafka source.
