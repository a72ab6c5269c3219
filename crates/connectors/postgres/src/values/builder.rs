//! One column's values, on their way into an array. A push that fails has added nothing.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BooleanArray, NullBufferBuilder, make_array};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::{ArrowNativeType, DataType};
use freshet_core::Result;

use super::{Kind, Unfit, binary, text};

pub(super) struct Builder {
    kind: Kind,
    /// Of a value, if that is fixed.
    width: Option<usize>,
    values: MutableBuffer,
    /// Where each text, or each list of `items`, ends. It starts with 0.
    offsets: Vec<i32>,
    items: Option<Box<Builder>>,
    nulls: NullBufferBuilder,
}

impl Builder {
    pub fn new(kind: &Kind) -> Self {
        let data_type = kind.data_type();
        Self {
            kind: kind.clone(),
            width: if data_type == DataType::Boolean {
                Some(1)
            } else {
                data_type.primitive_width()
            },
            values: MutableBuffer::new(0),
            offsets: vec![0],
            items: if let Kind::List(item, _) = kind { Some(Self::new(item).into()) } else { None },
            nulls: NullBufferBuilder::new(0),
        }
    }

    #[inline]
    pub fn push_null(&mut self) {
        match self.width {
            Some(width) => self.values.extend_zeros(width),
            None => self.offsets.push(self.offsets[self.offsets.len() - 1]),
        }
        self.nulls.append_null();
    }

    #[inline]
    pub fn push_binary(&mut self, value: &[u8]) -> Result<(), Unfit> {
        match self.kind {
            Kind::Boolean => self.fixed(u8::from(value != [0])),
            Kind::Int => self.fixed(binary::int(value)?),
            Kind::Bigint => self.fixed(binary::bigint(value)?),
            Kind::Real => self.fixed(f32::from_be_bytes(binary::exactly(value)?)),
            Kind::Double => self.fixed(f64::from_be_bytes(binary::exactly(value)?)),
            Kind::Decimal(_, scale) => self.fixed(binary::decimal(value, scale)?),
            Kind::Date => self.fixed(binary::date(value)?),
            Kind::Time => self.fixed(binary::time(value)?),
            Kind::Timestamp | Kind::Timestamptz => self.fixed(binary::timestamp(value)?),
            Kind::Bytes | Kind::Text | Kind::Printed | Kind::Unbounded => self.varying(value),
            Kind::Uuid => {
                let uuid = uuid::Uuid::from_bytes(binary::exactly(value)?);
                self.varying(uuid.hyphenated().encode_lower(&mut [0; 36]).as_bytes());
            }
            Kind::Jsonb => self.varying(value.strip_prefix(&[1]).ok_or(binary::MALFORMED)?),
            Kind::List(..) => return self.push_text(value),
        }
        Ok(())
    }

    #[inline]
    pub fn push_text(&mut self, value: &[u8]) -> Result<(), Unfit> {
        match self.kind {
            Kind::Boolean => self.fixed(u8::from(value == b"t")),
            Kind::Int => self.fixed(text::integer(value)? as i32),
            Kind::Bigint => self.fixed(text::integer(value)?),
            Kind::Real => self.fixed(text::float::<f32>(value)?),
            Kind::Double => self.fixed(text::float::<f64>(value)?),
            Kind::Decimal(_, scale) => self.fixed(text::decimal(value, scale)?),
            Kind::Date => self.fixed(text::date(value)?),
            Kind::Time => self.fixed(text::time(value)?),
            Kind::Timestamp | Kind::Timestamptz => self.fixed(text::timestamp(value)?),
            Kind::Bytes => self.varying(&text::bytes(value)?),
            Kind::Text | Kind::Uuid | Kind::Jsonb | Kind::Printed | Kind::Unbounded => {
                self.varying(value)
            }
            Kind::List(_, delimiter) => self.list(value, delimiter as u8)?,
        }
        Ok(())
    }

    /// An unfit binary value, as text.
    pub fn spell(&self, value: &[u8]) -> Vec<u8> {
        binary::spell(&self.kind, value).map_or_else(|| value.to_vec(), String::into_bytes)
    }

    #[inline]
    fn fixed<T: ArrowNativeType>(&mut self, value: T) {
        self.values.push(value);
        self.nulls.append_non_null();
    }

    /// A batch is cut long before its bytes could overflow an offset, even with a value of 1 GiB.
    #[inline]
    fn varying(&mut self, value: &[u8]) {
        self.values.extend_from_slice(value);
        self.offsets.push(self.values.len() as i32);
        self.nulls.append_non_null();
    }

    fn list(&mut self, value: &[u8], delimiter: u8) -> Result<(), Unfit> {
        let Some(items) = &mut self.items else { return Err(binary::MALFORMED) };
        let (len, bytes) = (items.nulls.len(), items.values.len());
        let pushed = text::elements(value, delimiter, |item| match item {
            Some(item) => items.push_text(item),
            None => {
                items.push_null();
                Ok(())
            }
        });
        if pushed.is_err() {
            items.nulls.truncate(len);
            items.values.truncate(bytes);
            items.offsets.truncate(len + 1);
            return pushed;
        }
        self.offsets.push(items.nulls.len() as i32);
        self.nulls.append_non_null();
        Ok(())
    }

    /// If it `keeps_room`, the next batch is expected to be as large.
    pub fn take(&mut self, keeps_room: bool) -> Result<ArrayRef> {
        let len = self.nulls.len();
        let room = |len: usize| if keeps_room { len } else { 0 };
        let mut offsets = Vec::with_capacity(room(self.offsets.len()));
        offsets.push(0);
        let values = MutableBuffer::new(room(self.values.len()));
        let values = std::mem::replace(&mut self.values, values);
        let offsets = std::mem::replace(&mut self.offsets, offsets);
        let nulls = self.nulls.finish();
        if self.kind == Kind::Boolean {
            return Ok(Arc::new(BooleanArray::new(
                values.iter().map(|it| *it != 0).collect(),
                nulls,
            )));
        }
        let data = ArrayData::builder(self.kind.data_type()).len(len).nulls(nulls);
        let data = match (&mut self.items, self.width) {
            (Some(items), _) => {
                data.add_buffer(offsets.into()).add_child_data(items.take(keeps_room)?.to_data())
            }
            (None, None) => data.add_buffer(offsets.into()).add_buffer(values.into()),
            (None, Some(_)) => data.add_buffer(values.into()),
        };
        Ok(make_array(data.build()?))
    }
}
