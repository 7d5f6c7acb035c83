//! Describes the image that the first argument names.

use std::num::NonZeroUsize;

use mlxcel::{Chat, GenerateOptions, Image, Loader, Message};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let image = Image::open(std::env::args().nth(1).ok_or("name an image file")?)?;
    // One tile is enough to tell what a picture shows; small print needs more.
    let model = Loader::new("HuggingFaceTB/SmolVLM-256M-Instruct")
        .max_image_tiles(NonZeroUsize::MIN)
        .load()?;
    let chat = Chat::new([Message::user("What is this?").with_image(image)]);
    println!("{}", model.generate(chat, &GenerateOptions::default())?.finish()?.text.trim());
    Ok(())
}
