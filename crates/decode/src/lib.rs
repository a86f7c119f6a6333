//! Messages to readings, without I/O or a clock.
