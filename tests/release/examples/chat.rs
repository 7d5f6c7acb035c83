//! Streams an answer.

use mlxcel::{Chat, GenerateOptions, Message, Model};

fn main() -> mlxcel::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let chat = Chat::new([Message::user("What is the capital of France?")]);
    for piece in model.generate(chat, &GenerateOptions::default())? {
        print!("{}", piece?);
    }
    Ok(())
}
