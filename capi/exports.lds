{
  global: fusecomm_*;
  local: *;
};
