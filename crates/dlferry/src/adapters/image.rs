//! The image crate's buffers as tensors of height x width x channels, and back.

use std::ops::{Deref, DerefMut};

use ::image::{DynamicImage, ImageBuffer, Pixel};

use super::checks::no_such_dtype;
use crate::element::checked_dtype;
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::layout::is_contiguous;
use crate::tensor::Unowned;
use crate::{DType, Element, Fixed, Rank, RawParts, ReadGuard, Rejected, Tensor, View, ViewMut};

/// Takes over the image's memory as a writable tensor of height x width x channels.
///
/// ```
/// use dlferry::Tensor;
/// use image::{ImageBuffer, Rgb, RgbImage};
///
/// let tensor = Tensor::try_from(RgbImage::from_pixel(640, 480, Rgb([1, 2, 3])))?;
/// assert_eq!(tensor.shape(), [480, 640, 3]);
/// let guard = tensor.read::<u8>()?;
/// let image = ImageBuffer::<Rgb<u8>, &[u8]>::try_from(guard.view())?;
/// assert_eq!(image[(639, 0)], Rgb([1, 2, 3]));
/// # Ok::<(), dlferry::Error>(())
/// ```
impl<T: Element, P: Pixel<Subpixel = T>> TryFrom<ImageBuffer<P, Vec<T>>> for Tensor {
    type Error = Rejected<ImageBuffer<P, Vec<T>>>;

    #[inline(always)]
    fn try_from(image: ImageBuffer<P, Vec<T>>) -> Result<Self, Self::Error> {
        let data = image.as_raw().as_ptr().cast_mut().cast();
        match Unowned::new(
            RawParts::new(data, checked_dtype::<T>(), &shape_of(&image)).writable(true),
        ) {
            Ok(unowned) => Ok(unowned.in_vec(image.into_raw())),
            Err(error) => Err(Rejected::new(error, image)),
        }
    }
}

#[inline]
fn shape_of<P: Pixel, C: Deref<Target = [P::Subpixel]>>(image: &ImageBuffer<P, C>) -> [usize; 3] {
    [image.height() as usize, image.width() as usize, P::CHANNEL_COUNT.into()]
}

/// The width and height of an image of `P` with this shape.
#[inline]
fn dimensions<P: Pixel>(shape: &[usize]) -> Result<(u32, u32)> {
    let wanted = usize::from(P::CHANNEL_COUNT);
    let (height, width) = match *shape {
        [height, width, channels] if channels == wanted => (height, width),
        [height, width] if wanted == 1 => (height, width),
        _ => return Err(not_an_image(shape, &wanted)),
    };
    match (width.try_into(), height.try_into()) {
        (Ok(width), Ok(height)) => Ok((width, height)),
        _ => bail!(Shape, "an image's height and width must fit 32 bits, got shape {shape:?}"),
    }
}

#[cold]
fn not_an_image(shape: &[usize], channels: &dyn std::fmt::Display) -> Error {
    let kind = if shape.len() == 3 { ErrorKind::Shape } else { ErrorKind::Rank };
    Error::new(kind, format_args!("expected height x width x {channels}, got shape {shape:?}"))
}

/// The width and height of a layout that an image of `P` can share.
#[inline]
fn shareable<P: Pixel>((shape, strides): (&[usize], &[isize])) -> Result<(u32, u32)> {
    let dimensions = dimensions::<P>(shape)?;
    if !is_contiguous(shape, strides) {
        bail!(
            CopyNeeded,
            "an image can share only contiguous pixels, got shape {shape:?} with strides \
             {strides:?}; use copy_to_image"
        );
    }
    Ok(dimensions)
}

#[inline]
fn assemble<P: Pixel, C: Deref<Target = [P::Subpixel]>>(
    (width, height): (u32, u32),
    pixels: Option<C>,
) -> ImageBuffer<P, C> {
    pixels
        .and_then(|pixels| ImageBuffer::from_raw(width, height, pixels))
        .expect("the shape and the strides were checked")
}

/// Defines the conversions of one kind of view, shared or mutable.
macro_rules! views {
    ($view:ident, $deref:ident $(, $mut:ident)?) => {
        /// Shares the pixels, if the view is contiguous and height x width x channels. For one
        /// channel, height x width will do.
        impl<'a, T: Element, R: Rank, P: Pixel<Subpixel = T>> TryFrom<$view<'a, T, R>>
            for ImageBuffer<P, &'a $($mut)? [T]>
        {
            type Error = Error;

            #[inline]
            fn try_from(view: $view<'a, T, R>) -> Result<Self> {
                Ok(assemble(shareable::<P>(view.0.axes())?, view.0.into_slice().ok()))
            }
        }

        /// Borrows the pixels as height x width x channels.
        impl<'a, T: Element, P: Pixel<Subpixel = T>, C: $deref<Target = [T]>>
            TryFrom<&'a $($mut)? ImageBuffer<P, C>> for $view<'a, T, Fixed<3>>
        {
            type Error = Error;

            #[inline]
            fn try_from(image: &'a $($mut)? ImageBuffer<P, C>) -> Result<Self> {
                let shape = shape_of(image);
                let values: &$($mut)? [T] = image;
                // An image's container may be longer than its pixels need.
                let len = shape.into_iter().fold(1, usize::saturating_mul).min(values.len());
                Self::from_slice(shape, &$($mut)? values[..len])
            }
        }
    };
}

views!(View, Deref);
views!(ViewMut, DerefMut, mut);

/// A tensor's memory as the container of an [`ImageBuffer`]. It keeps the memory alive, and
/// writers out, until it is dropped.
#[derive(Debug)]
pub struct SharedPixels<T: Element>(ReadGuard<T, Fixed<1>>);

impl<T: Element> Deref for SharedPixels<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.0.as_slice().expect("a flattened guard is contiguous")
    }
}

/// Shares the pixels in an image that has no lifetime, if the tensor is contiguous and height x
/// width x channels. For one channel, height x width will do.
impl<T: Element, P: Pixel<Subpixel = T>> TryFrom<Tensor> for ImageBuffer<P, SharedPixels<T>> {
    type Error = Rejected<Tensor>;

    #[inline(always)]
    fn try_from(tensor: Tensor) -> Result<Self, Self::Error> {
        let typed = tensor.expect_typed::<T>(None);
        match typed.and_then(|()| shareable::<P>((tensor.shape(), tensor.strides()))) {
            Ok(size) => {
                Ok(assemble(size, ReadGuard::try_from(tensor)?.flattened().map(SharedPixels)))
            }
            Err(error) => Err(Rejected::new(error, tensor)),
        }
    }
}

impl Tensor {
    /// Copies a host tensor of height x width x channels, with any strides, into an image. For
    /// one channel, height x width will do. Channels-first data needs a
    /// [`permute([1, 2, 0])`](Self::permute), which costs nothing more.
    ///
    /// # Errors
    /// If the dtype or shape does not fit `P`, or the tensor cannot be [copied](Self::copy).
    pub fn copy_to_image<P: Pixel<Subpixel: Element>>(
        &self,
    ) -> Result<ImageBuffer<P, Vec<P::Subpixel>>> {
        self.expect_typed::<P::Subpixel>(None)?;
        Ok(assemble(dimensions::<P>(self.shape())?, Some(self.to_vec()?)))
    }
}

macro_rules! dynamic_images {
    ($($dtype:ident: $($channels:literal $variant:ident),+;)*) => {
        /// Takes over the image's memory as a writable tensor of height x width x channels, in
        /// `uint8`, `uint16` or `float32`.
        impl TryFrom<DynamicImage> for Tensor {
            type Error = Rejected<DynamicImage>;

            fn try_from(image: DynamicImage) -> Result<Self, Self::Error> {
                match image {
                    $($(DynamicImage::$variant(buffer) => {
                        Self::try_from(buffer).map_err(|back| back.map(DynamicImage::$variant))
                    })+)*
                    image => {
                        let error = error!(DType, "no dtype fits {:?} pixels", image.color());
                        Err(Rejected::new(error, image))
                    }
                }
            }
        }

        impl Tensor {
            /// [`copy_to_image`](Self::copy_to_image) with the pixel type that the dtype and the
            /// number of channels call for: grey, grey with alpha, RGB or RGBA.
            ///
            /// # Errors
            /// Unless it is `uint8` or `uint16` with 1 to 4 channels, or `float32` with 3 or 4.
            pub fn copy_to_dynamic_image(&self) -> Result<DynamicImage> {
                let channels = if self.ndim() == 2 { Some(&1) } else { self.shape().get(2) };
                match self.dtype() {
                    $(DType::$dtype => match channels {
                        $(Some($channels) => self.copy_to_image().map(DynamicImage::$variant),)+
                        _ => Err(not_an_image(
                            self.shape(),
                            &format_args!("one of {:?} for {}", [$($channels),+], self.dtype()),
                        )),
                    },)*
                    _ => Err(no_such_dtype(self, "DynamicImage", [$(DType::$dtype),*])),
                }
            }
        }
    };
}

dynamic_images! {
    UINT8: 1 ImageLuma8, 2 ImageLumaA8, 3 ImageRgb8, 4 ImageRgba8;
    UINT16: 1 ImageLuma16, 2 ImageLumaA16, 3 ImageRgb16, 4 ImageRgba16;
    FLOAT32: 3 ImageRgb32F, 4 ImageRgba32F;
}
