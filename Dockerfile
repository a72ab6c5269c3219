FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -r /var/lib/apt/lists \
    && useradd --system --uid 10001 --home-dir /var/lib/freshet --create-home freshet
COPY --from=build /source/target/release/freshet /usr/local/bin/freshet
# A number, so that Kubernetes can tell that it isn't root.
USER 10001
WORKDIR /var/lib/freshet
ENV FRESHET__DATA_DIR=/var/lib/freshet
EXPOSE 8000 47470 5433 9092
ENTRYPOINT ["freshet"]
CMD ["serve"]
