#include "comm/queue/stream_launch.h"

namespace fusecomm {

absl::Status LaunchOnStream(Engine& engine, Dispatcher& dispatcher, StreamLauncher& launcher,
                            const std::shared_ptr<Operation>& operation, int rank) {
  operation->enqueueing = operation->on_stream = true;
  // The queue has it first, because enqueueing can wait for peers, and so needs a deadline.
  if (!operation->captured) engine.Start(dispatcher, operation, /*urgent=*/false);
  if (const absl::Status status = launcher.Enqueue(operation); !status.ok())
    operation->enqueued = WithContext(absl::StrCat("rank ", rank), status);
  operation->enqueueing = false;
  if (!operation->captured) {
    engine.WakeSleeper();
    // The stream will wait for it.
    if (operation->comparison != nullptr && !operation->comparison->finished())
      engine.WakeProgressThread();
    return absl::OkStatus();
  }
  FUSECOMM_RETURN_IF_ERROR(operation->enqueued);
  const Engine::Lock lock(engine);
  engine.Finish(*operation, absl::OkStatus());
  return absl::OkStatus();
}

}  // namespace fusecomm
