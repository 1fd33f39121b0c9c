//! The fields that the gateway adds to a request for a provider. A provider may reject any of them as unknown.

/// A set of fields that the gateway adds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AddedFields {
    /// `stream_options`, for the usage of a stream.
    pub usage_option: bool,
    /// The gateway's output cap, sent as `max_completion_tokens`. OpenAI's reasoning models reject `max_tokens`, but
    /// some other providers know only `max_tokens`.
    pub completion_cap: bool,
    /// `store: false`.
    pub store: bool,
    /// The Model's default parameters.
    pub defaults: bool,
}

impl AddedFields {
    pub(crate) fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self {
            usage_option: self.usage_option || other.usage_option,
            completion_cap: self.completion_cap || other.completion_cap,
            store: self.store || other.store,
            defaults: self.defaults || other.defaults,
        }
    }

    /// Returns the fields in this set that a provider's error message mentions.
    pub(crate) fn named_in(self, message: &str) -> Self {
        let names = |field: &str| message.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == field);
        Self {
            usage_option: self.usage_option && (names("stream_options") || names("include_usage")),
            completion_cap: self.completion_cap && names("max_completion_tokens"),
            store: self.store && names("store"),
            defaults: false,
        }
    }

    /// Returns the fields to omit next after an error that mentions none of them. `store: false` is never omitted.
    pub(crate) fn likeliest_cause(self) -> Self {
        if self.defaults { Self { defaults: true, ..Self::default() } } else { Self { store: false, ..self } }
    }
}
