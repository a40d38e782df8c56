//! `leanburn completions`.

use clap::{Command, CommandFactory, ValueEnum};
use clap_complete::Shell;

use super::arguments::Arguments;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Program {
    Leanburn,
    Train,
}

pub(super) fn script(shell: Shell, program: Program) -> String {
    let all = Arguments::command();
    let (command, name) = match program {
        Program::Leanburn => {
            let shown = all.get_subcommands().filter(|command| !command.is_hide_set());
            (Command::new("leanburn").subcommands(shown.cloned()), "leanburn")
        }
        Program::Train => (all.find_subcommand("train").expect("it is a command").clone(), "train"),
    };
    let mut script = Vec::new();
    let mut command = command.version(env!("CARGO_PKG_VERSION")).args(all.get_arguments().cloned());
    clap_complete::generate(shell, &mut command, name, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        for command in Arguments::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.starts_with("Example: ") && help.contains(command.get_name()), "{help}");
            for example in help["Example: ".len()..].lines() {
                let words = example
                    .split_whitespace()
                    .take_while(|word| *word != ">")
                    .filter(|word| *word != "leanburn");
                assert!(
                    Arguments::try_parse_from(["leanburn"].into_iter().chain(words)).is_ok(),
                    "{example}"
                );
            }
        }
    }

    #[test]
    fn scripts_know_each_programs_flags_and_no_hidden_command() {
        for &shell in Shell::value_variants() {
            let [all, train] = [Program::Leanburn, Program::Train].map(|program| script(shell, program));
            assert!(all.contains("dtype") && !all.contains(crate::tasks::bench::WORKER_COMMAND), "{shell}");
            assert!(
                train.contains("stop-after") && train.contains("json") && !train.contains("dtype"),
                "{shell}"
            );
        }
    }
}
