//! Traces over OTLP.
