//! Exits the process when a critical task or thread panics.
//!
//! A panic ends only its own task or thread. The process would stay ready, with keys that no longer change or requests that
//! nobody answers, so it is ended instead, and whatever supervises it starts it again.

/// `EX_SOFTWARE`.
pub const EXIT_STATUS: i32 = 70;

/// Ends the process if a panic unwinds through it.
pub struct Guard;

impl Drop for Guard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            std::process::exit(EXIT_STATUS);
        }
    }
}

/// Ends the process if `work` panics. It may complete, or be cancelled.
pub async fn task<T>(work: impl Future<Output = T>) -> T {
    let work = std::panic::AssertUnwindSafe(work);
    futures_util::FutureExt::catch_unwind(work).await.unwrap_or_else(|_| std::process::exit(EXIT_STATUS))
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    use super::*;

    const PART: &str = "LLMGW_TEST_PANICKING_PART";

    #[tokio::test]
    async fn a_panic_in_a_critical_task_or_thread_ends_the_process() {
        match env::var(PART).as_deref() {
            Ok("task") => return drop(tokio::spawn(task(async { panic!("in a task") })).await),
            Ok(_) => {
                let thread = std::thread::spawn(|| {
                    let _exit_on_panic = Guard;
                    panic!("in a thread")
                });
                return drop(thread.join());
            }
            Err(_) => {}
        }
        for part in ["task", "thread"] {
            let mut this_test = Command::new(env::current_exe().unwrap());
            let output = this_test.arg("a_panic_in_a_critical_task").env(PART, part).output().unwrap();
            assert_eq!(output.status.code(), Some(EXIT_STATUS), "{part}");
        }
    }
}
