//! The `image` feature.

#![cfg(feature = "image")]

mod support;

use dlferry::{DType, ErrorKind, Result, SharedPixels, Tensor, View3, ViewMut3};
use image::{ColorType, DynamicImage, ImageBuffer, Luma, Rgb, Rgb32FImage, RgbImage, Rgba};
use support::{counting, on_gpu, refused};

/// Three wide and two high; each pixel is its row, its column and 7.
fn picture() -> RgbImage {
    RgbImage::from_fn(3, 2, |x, y| Rgb([y as u8, x as u8, 7]))
}

#[test]
fn an_image_is_taken_over_as_height_width_channels() -> Result<()> {
    let image = picture();
    let address = image.as_ptr();
    let tensor = Tensor::try_from(image)?;
    assert_eq!(tensor.shape(), [2, 3, 3]);
    assert_eq!(tensor.select(0, 1)?.select(0, 2)?.to_vec::<u8>()?, [1, 2, 7]);

    let mut guard = tensor.write::<u8>()?;
    ImageBuffer::<Rgb<u8>, &mut [u8]>::try_from(guard.view_mut())?.put_pixel(2, 0, Rgb([9; 3]));
    assert_eq!(guard[[0, 2, 1]], 9);
    let back = ImageBuffer::<Rgb<u8>, &[u8]>::try_from(guard.view())?;
    assert_eq!((back.as_ptr(), back.dimensions(), back[(1, 1)]), (address, (3, 2), Rgb([1, 1, 7])));
    Ok(())
}

#[test]
fn a_borrowed_image_is_a_view_without_its_spare_values() -> Result<()> {
    let mut values = [1u16, 2, 3, 4, 5];
    let mut image = ImageBuffer::<Luma<u16>, _>::from_raw(2, 2, &mut values[..]).unwrap();
    ViewMut3::try_from(&mut image)?[[1, 0, 0]] = 30;
    let view = View3::try_from(&image)?;
    assert_eq!((view.as_ptr(), view.to_vec()?), (image.as_ptr(), vec![1, 2, 30, 4]));
    let owned = ImageBuffer::<Luma<u16>, _>::from_raw(2, 2, values.to_vec()).unwrap();
    assert_eq!(Tensor::try_from(owned)?.to_vec::<u16>()?, [1, 2, 30, 4]);
    Ok(())
}

#[test]
fn shared_pixels_keep_the_memory_alive_and_writers_out() -> Result<()> {
    let tensor = Tensor::try_from(picture())?;
    let image = ImageBuffer::<Rgb<u8>, SharedPixels<u8>>::try_from(tensor.clone())?;
    assert_eq!(image.as_ptr(), tensor.data_ptr().cast_const());
    refused(tensor.write::<u8>(), ErrorKind::Borrowed, "already borrowed");
    drop(tensor);
    assert!(image.pixels().eq(picture().pixels()));
    Ok(())
}

#[test]
fn a_tensor_that_is_being_written_comes_back() -> Result<()> {
    let tensor = Tensor::try_from(picture())?;
    let _writer = tensor.write::<u8>()?;
    let rejected = ImageBuffer::<Rgb<u8>, SharedPixels<u8>>::try_from(tensor.clone()).unwrap_err();
    assert_eq!(rejected.kind(), ErrorKind::Borrowed);
    assert_eq!(rejected.into_input().data_ptr(), tensor.data_ptr());
    Ok(())
}

#[test]
fn every_dynamic_image_is_taken_over_and_copied_back() -> Result<()> {
    use ColorType::*;
    for color in [L8, La8, Rgb8, Rgba8, L16, La16, Rgb16, Rgba16, Rgb32F, Rgba32F] {
        let mut image = DynamicImage::new(3, 2, color);
        image::imageops::replace(&mut image, &DynamicImage::from(picture()), 0, 0);
        let expected = image.clone();
        let address = image.as_bytes().as_ptr();
        let tensor = Tensor::try_from(image)?;
        assert_eq!(tensor.data_ptr().cast_const(), address);
        assert_eq!(tensor.shape(), [2, 3, color.channel_count().into()]);
        assert_eq!(tensor.to_bytes()?, expected.as_bytes());
        let back = tensor.copy_to_dynamic_image()?;
        assert_eq!((back.color(), back.as_bytes()), (color, expected.as_bytes()));
    }
    Ok(())
}

#[test]
fn grey_images_need_no_channel_axis() -> Result<()> {
    let grey = Tensor::from_vec([1, 2], vec![5u8, 6])?;
    let guard = grey.read_fixed::<u8, 2>()?;
    assert_eq!(ImageBuffer::<Luma<u8>, &[u8]>::try_from(guard.view())?[(1, 0)], Luma([6]));
    assert_eq!(grey.copy_to_dynamic_image()?.color(), ColorType::L8);
    Ok(())
}

#[test]
fn channels_first_data_comes_back_and_can_be_copied() -> Result<()> {
    let planes = counting(&[3, 1, 2])?.permute([1, 2, 0])?;
    let rejected = ImageBuffer::<Rgb<f32>, SharedPixels<f32>>::try_from(planes).unwrap_err();
    assert_eq!(rejected.kind(), ErrorKind::CopyNeeded);
    assert!(rejected.to_string().contains("copy_to_image"), "{rejected}");
    let image: Rgb32FImage = rejected.into_input().copy_to_image()?;
    assert_eq!(image[(1, 0)], Rgb([1.0, 3.0, 5.0]));
    Ok(())
}

#[test]
fn what_is_no_image_is_named() -> Result<()> {
    let bytes = |shape: &[usize]| Tensor::zeros(shape, DType::UINT8);
    refused(bytes(&[2, 2, 3])?.copy_to_image::<Rgba<u8>>(), ErrorKind::Shape, "width x 4");
    refused(bytes(&[2, 2])?.copy_to_image::<Rgb<u8>>(), ErrorKind::Rank, "[2, 2]");
    refused(bytes(&[2, 2, 3])?.copy_to_image::<Rgb<u16>>(), ErrorKind::DType, "got uint8");
    refused(bytes(&[0, 1 << 32, 3])?.copy_to_image::<Rgb<u8>>(), ErrorKind::Shape, "32 bits");
    refused(bytes(&[1, 2, 2, 3])?.copy_to_dynamic_image(), ErrorKind::Rank, "[1, 2, 2, 3]");
    refused(counting(&[2, 2, 1])?.copy_to_dynamic_image(), ErrorKind::Shape, "[3, 4] for float32");
    refused(Tensor::full([1, 1], 0i8)?.copy_to_dynamic_image(), ErrorKind::DType, "got int8");
    refused(on_gpu(&[1, 1], DType::UINT8)?.copy_to_dynamic_image(), ErrorKind::Device, "cuda");
    Ok(())
}

#[test]
fn empty_images() -> Result<()> {
    let tensor = Tensor::try_from(RgbImage::new(0, 4))?;
    let image = ImageBuffer::<Rgb<u8>, SharedPixels<u8>>::try_from(tensor)?;
    assert_eq!((image.dimensions(), image.pixels().count()), ((0, 4), 0));
    Ok(())
}
