//! Environment variables, read the way people type them.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Result, error};

/// The variable without surrounding white space. Empty counts as unset.
pub fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// The variable as a number, or an error that quotes it.
pub fn number<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let parse = |value: String| {
        value.parse().map_err(|cause| {
            error!(InvalidArgument, "{name}={value:?} is not a usable whole number: {cause}")
        })
    };
    text(name).map(parse).transpose()
}

/// The variable as one of `choices`, whatever its case.
#[inline(always)]
pub fn choice<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let pick = |value: String| {
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&value));
        found.map(|&(_, choice)| choice).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
            error!(InvalidArgument, "{name}={value:?} is not one of {}", words.join(", "))
        })
    };
    text(name).map(pick).transpose()
}

/// The variable as a switch.
#[inline(always)]
pub fn flag(name: &str) -> Result<Option<bool>> {
    const WORDS: &[(&str, bool)] = &[
        ("1", true),
        ("on", true),
        ("true", true),
        ("yes", true),
        ("0", false),
        ("off", false),
        ("false", false),
        ("no", false),
    ];
    choice(name, WORDS)
}

/// How long a wait lasts when its caller names no time-out.
pub fn default_timeout() -> Result<Duration> {
    Ok(Duration::from_millis(number("GPURDMA_TIMEOUT_MS")?.filter(|&given| given > 0).unwrap_or(300_000)))
}

/// How many times their usual number of cases the property tests take.
#[cfg(test)]
pub fn test_rounds() -> u64 {
    number("GPURDMA_TEST_ROUNDS").unwrap().unwrap_or(1)
}
