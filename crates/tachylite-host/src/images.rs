//! Decoding BMP, JPEG, JPEG 2000, PNG, PNM, TIFF and WebP files.
//!
//! A few bytes can claim any size, so the size in the header is checked before any pixel is decoded.

use std::io::Cursor;
use std::sync::Arc;

use hayro_jpeg2000::DecodeSettings;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, ImageResult, RgbImage};
use tachylite_ir::{HostKernel, Result, Tensor, bail, ensure, host_function};

/// More than a camera takes. As RGB they are 384 MiB.
const MAX_PIXELS: u64 = 1 << 27;

/// The channels of a decoded image.
#[derive(Clone, Copy)]
pub enum Channels {
    /// Red, green and blue.
    Rgb,
    /// Blue, green and red.
    Bgr,
    /// The luma of ITU-R BT.601.
    Gray,
}

fn decoder(file: &[u8]) -> ImageResult<Box<dyn ImageDecoder + '_>> {
    if let Ok(jpeg_2000) = hayro_jpeg2000::Image::new(file, &DecodeSettings::default()) {
        return Ok(Box::new(jpeg_2000));
    }
    let reader = ImageReader::new(Cursor::new(file)).with_guessed_format()?;
    Ok(Box::new(reader.into_decoder()?))
}

/// The image, or an empty one if the file is damaged or of another format.
fn decode(file: &[u8]) -> Result<RgbImage> {
    let decoded = match decoder(file) {
        Ok(decoder) => {
            let (width, height) = decoder.dimensions();
            ensure!(
                u64::from(width) * u64::from(height) <= MAX_PIXELS,
                InvalidInput,
                "an image of {width} by {height} is beyond the limit of 2^{} pixels",
                MAX_PIXELS.ilog2()
            );
            DynamicImage::from_decoder(decoder)
        }
        Err(cause) => Err(cause),
    };
    match decoded {
        Err(ImageError::Limits(cause)) => bail!(InvalidInput, "the image is too large: {cause}"),
        other => Ok(other.unwrap_or_default().into_rgb8()),
    }
}

/// With weights in 65,536ths.
fn luma(&[red, green, blue]: &[u8; 3]) -> u8 {
    let sum = 19595 * u32::from(red) + 38470 * u32::from(green) + 7471 * u32::from(blue);
    ((sum + (1 << 15)) >> 16) as u8
}

/// Turns the bytes of a file into `u8[height, width, channels]`.
pub fn decode_image(channels: Channels) -> Arc<dyn HostKernel> {
    host_function("decode_image", move |inputs, _| {
        let image = decode(inputs[0].as_slice()?)?;
        let (height, width) = (image.height() as usize, image.width() as usize);
        let mut bytes = image.into_raw();
        let pixels = bytes.as_chunks_mut::<3>().0;
        let decoded = match channels {
            Channels::Gray => {
                Tensor::new([height, width, 1], Vec::from_iter(pixels.iter().map(luma)))
            }
            Channels::Bgr => {
                pixels.iter_mut().for_each(|pixel| pixel.reverse());
                Tensor::new([height, width, 3], bytes)
            }
            Channels::Rgb => Tensor::new([height, width, 3], bytes),
        };
        Ok(vec![decoded?])
    })
}
